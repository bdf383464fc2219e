"""Generates with a model that mlx-lm shards: llama.py FOLDER PROMPT. Rank 0 prints JSON."""

import json
import sys

import ferrule

ferrule.stand_in_for_mlx()

import mlx.core as mx  # noqa: E402
from mlx_lm import stream_generate  # noqa: E402
from mlx_lm.utils import sharded_load  # noqa: E402

world = mx.distributed.init()
model, tokenizer = sharded_load(sys.argv[1], tensor_group=world)
held = mx.get_active_memory()
tokens = [r.token for r in stream_generate(model, tokenizer, list(sys.argv[2].encode()), 8)]
results = mx.distributed.all_gather(mx.array([[held, *tokens]])).tolist()
if world.rank() == 0:
    print(json.dumps(results))
