"""Writes small seeded checkpoints and tokenizers, laid out as transformers lays them out."""

import json

import numpy as np
from safetensors.numpy import save_file

START, END, END_OF_TURN = 256, 257, 258
SPECIAL_TOKENS = ["<s>", "</s>", "<|end|>"]

GPT2 = {
    "model_type": "gpt2",
    "vocab_size": 300,
    "n_positions": 600,
    "n_embd": 48,
    "n_head": 3,
    "n_layer": 2,
    "n_inner": None,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
}
LLAMA = {
    "model_type": "llama",
    "vocab_size": 300,
    "max_position_embeddings": 600,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
# A head of 16 features has pairs in each of the three bands.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CONFIGS = {
    "gpt2": GPT2,
    "gpt2-options": GPT2
    | {
        "n_inner": 70,
        "activation_function": "gelu",
        "scale_attn_by_inverse_layer_idx": True,
        "tie_word_embeddings": False,
    },
    "gpt2-relu": GPT2 | {"activation_function": "relu", "scale_attn_weights": False},
    "llama": LLAMA | {"rope_theta": 1000, "rope_scaling": None},
    "llama-biases": LLAMA | {"attention_bias": True, "mlp_bias": True, "head_dim": 24},
    "llama-linear": LLAMA | {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3-old-config": LLAMA
    | {"rope_theta": 500.0, "rope_scaling": LLAMA3_ROPE, "tie_word_embeddings": True},
    "llama3": LLAMA | {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0}},
    "qwen2": LLAMA
    | {
        "model_type": "qwen2",
        "num_key_value_heads": 1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "use_sliding_window": False,
        "sliding_window": 4,
        "layer_types": ["full_attention"] * 2,
        "tie_word_embeddings": True,
    },
}


def gpt2_shapes(config):
    width = config["n_embd"]
    inner = config["n_inner"] or 4 * width
    shapes = {"wte.weight": (config["vocab_size"], width)}
    shapes["wpe.weight"] = (config["n_positions"], width)
    parts = {"ln_f": (width,)}
    for layer in range(config["n_layer"]):
        block = {
            "ln_1": (width,),
            "attn.c_attn": (width, 3 * width),
            "attn.c_proj": (width, width),
            "ln_2": (width,),
            "mlp.c_fc": (width, inner),
            "mlp.c_proj": (inner, width),
        }
        parts |= {f"h.{layer}.{name}": shape for name, shape in block.items()}
    for name, shape in parts.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return {f"transformer.{name}": shape for name, shape in shapes.items()}


def llama_shapes(config):
    width, inner = config["hidden_size"], config["intermediate_size"]
    size = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    out_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    qkv_bias = out_bias or config["model_type"] == "qwen2"
    block = {
        "input_layernorm": ((width,), False),
        "self_attn.q_proj": ((queries, width), qkv_bias),
        "self_attn.k_proj": ((keys, width), qkv_bias),
        "self_attn.v_proj": ((keys, width), qkv_bias),
        "self_attn.o_proj": ((width, queries), out_bias),
        "post_attention_layernorm": ((width,), False),
        "mlp.gate_proj": ((inner, width), mlp_bias),
        "mlp.up_proj": ((inner, width), mlp_bias),
        "mlp.down_proj": ((width, inner), mlp_bias),
    }
    shapes = {"embed_tokens.weight": (config["vocab_size"], width), "norm.weight": (width,)}
    for layer in range(config["num_hidden_layers"]):
        for name, (shape, has_bias) in block.items():
            shapes[f"layers.{layer}.{name}.weight"] = shape
            if has_bias:
                shapes[f"layers.{layer}.{name}.bias"] = shape[:1]
    return {f"model.{name}": shape for name, shape in shapes.items()}


def seeded_tensors(config):
    shapes = (gpt2_shapes if config["model_type"] == "gpt2" else llama_shapes)(config)
    table_shape = next(iter(shapes.values()))
    if not config.get("tie_word_embeddings", True):
        shapes["lm_head.weight"] = table_shape
    random = np.random.default_rng(1)
    tensors = {}
    for name, shape in shapes.items():
        is_gain = len(shape) == 1 and name.endswith("weight")
        values = random.standard_normal(shape, np.float32) * np.float32(table_shape[1] ** -0.5)
        tensors[name] = values + np.float32(is_gain)
    return tensors


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2), encoding="utf-8")


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text(encoding="utf-8")) | changes)


def write_model(folder, config, tensors=None, shards=1):
    """Writes a whole model with a byte-level tokenizer, and returns its tensors."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = tensors or seeded_tensors(config)
    write_json(folder / "config.json", config)
    write_json(folder / "tokenizer.json", byte_level_tokenizer())
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return tensors
    files = [f"model-{index + 1:05}-of-{shards:05}.safetensors" for index in range(shards)]
    homes = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        part = {name: tensor for name, tensor in tensors.items() if homes[name] == file}
        save_file(part, folder / file, {"format": "pt"})
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": homes})
    return tensors


def tokenizer_file(vocabulary, model_options=None, **parts):
    """Token i is byte i, then come the special tokens, then the rest of the vocabulary."""
    tokens = vocabulary[:256] + SPECIAL_TOKENS + vocabulary[256:]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [
        {"id": START + index, "content": content, "special": True, **flags}
        for index, content in enumerate(SPECIAL_TOKENS)
    ]
    model = {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": []}
    return {"version": "1.0", "added_tokens": added, "model": model | (model_options or {})} | parts


def byte_level_tokenizer(extra_tokens=()):
    """GPT-2's kind, which spells the bytes that do not print with letters from U+0100 on."""
    hidden = [*range(33), *range(127, 161), 173]
    letters = [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
    extra = ["".join(letters[byte] for byte in token) for token in extra_tokens]
    stage = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return tokenizer_file(letters + extra, pre_tokenizer=stage, decoder=stage)


def sentencepiece_tokenizer():
    """Llama 2's kind: it adds a start token and a space, and its decoder drops that space."""
    space = "\N{LOWER ONE EIGHTH BLOCK}"
    text = [{"Sequence": {"id": "A", "type_id": 0}}]
    return tokenizer_file(
        [f"<0x{byte:02X}>" for byte in range(256)] + [space, *"abcdefghijklmnopqrstuvwxyz"],
        {"byte_fallback": True},
        normalizer={
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": space},
                {"type": "Replace", "pattern": {"String": " "}, "content": space},
            ],
        },
        post_processor={
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, *text],
            "pair": [*text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [START], "tokens": ["<s>"]}},
        },
        decoder={
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": space}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
    )
