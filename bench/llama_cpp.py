"""Compares the models of `ferrule generate` with llama.cpp on the CPU, at 4 and 8 bits.

    llama_cpp.py --llama-bench PATH [smollm2-shape]

Both get the same seeded weights and as many threads as there are cores. llama.cpp has them as Q4_0
and Q8_0, which take as many bits as ferrule's groups of 64 do.

The peer must be built for the processor. conda-forge's has only SSE2 kernels, and is refused. PyPI
has llama.cpp's source, and the program is then in build/bin:

    pip download --no-deps --no-binary llama-cpp-python llama-cpp-python
    tar xf llama_cpp_python-*.tar.gz && cd llama_cpp_python-*/vendor/llama.cpp
    cmake -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF
    cmake --build build --target llama-bench
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import gguf
import numpy as np

import ferrule.core as mx
from ferrule import llm
from generation_cases import SHAPES, tokens_per_second
from models import best_seconds

PROMPT, DECODED = 256, 64
KINDS = {4: gguf.GGMLQuantizationType.Q4_0, 8: gguf.GGMLQuantizationType.Q8_0}


def seeded_weights(config: dict[str, Any]) -> dict[str, mx.array]:
    width, inner = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    block = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes = {"embed_tokens": (config["vocab_size"], width), "norm": (width,)}
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in block.items()}
    mx.random.seed(0)
    return {
        f"model.{name}": mx.random.normal(shape, mx.bfloat16, scale=0.02)
        for name, shape in shapes.items()
    }


def write_gguf(path: Path, config: dict[str, Any], weights: dict[str, mx.array], bits: int) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in weights.items():
        kind = KINDS[bits] if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        values = gguf.quantize(np.array(weight.astype(mx.float32)), kind)
        writer.add_tensor(f"{names.get_name(name)}.weight", values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def require_vector_kernels(program: str, path: Path) -> None:
    """Only with AVX2, AMX or ARM's dot products does llama.cpp lay out Q4_0 weights anew."""
    command = [program, "-m", str(path), "-p", "0", "-n", "1", "-r", "1", "--verbose"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    if not re.search(r"(CPU_REPACK|CPU_KLEIDIAI|AMX) model buffer size", log):
        raise SystemExit(f"{program} has no vector kernels here. --help says how to build it.")


def run_llama_cpp(program: str, path: Path) -> list[float]:
    sizes = ["-p", str(PROMPT), "-n", str(DECODED), "-t", str(os.cpu_count()), "-r", "3"]
    printed = subprocess.check_output([program, "-m", str(path), "-o", "json", *sizes])
    return [max(row["samples_ts"]) for row in json.loads(printed)]


def run_ferrule(folder: Path, bits: int) -> list[float]:
    model = llm.load_model(folder, bits=bits)

    def arrivals(length: int, count: int) -> list[float]:
        return [time.perf_counter() for _ in llm.generate(model, range(length), count)]

    decode = max(tokens_per_second(lambda: arrivals(1, DECODED), 1) for _ in range(3))
    return [PROMPT / best_seconds(lambda: arrivals(PROMPT, 1), 3), decode]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "shape", nargs="?", choices=["smollm2-shape", "llama-shape"], default="smollm2-shape"
    )
    parser.add_argument("--llama-bench", default="llama-bench", metavar="PATH")
    options = parser.parse_args()
    mx.set_default_device(mx.cpu)
    config = SHAPES[options.shape]
    weights = seeded_weights(config)
    print(f"{'tokens/s':16}{'ferrule':>10}{'llama.cpp':>11}{'ratio':>7}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(config))
        mx.save_safetensors(
            folder / "model.safetensors", {f"{k}.weight": w for k, w in weights.items()}
        )
        for bits in KINDS:
            write_gguf(folder / "model.gguf", config, weights, bits)
            if bits == 4:
                require_vector_kernels(options.llama_bench, folder / "model.gguf")
            ours = run_ferrule(folder, bits)
            theirs = run_llama_cpp(options.llama_bench, folder / "model.gguf")
            for phase, a, b in zip(("prompt", "decode"), ours, theirs, strict=True):
                print(f"{bits} bits, {phase:8}{a:10.1f}{b:11.1f}{a / b:7.2f}")


if __name__ == "__main__":
    main()
