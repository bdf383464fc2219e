"""GPT-2 and Llama in NumPy's float64, with no cache. It shares no code with ferrule."""

import math

import numpy as np

ACTIVATIONS = {
    "gelu_new": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / np.sqrt(2))),
    "relu": lambda x: np.maximum(x, 0),
}


def attention(q, k, v, scale):
    """Each is (position, head, feature)."""
    length, heads, _ = q.shape
    k, v = (np.repeat(x, heads // x.shape[1], axis=1) for x in (k, v))
    scores = np.einsum("qhf,khf->hqk", q, k) * scale
    scores = np.where(np.tri(length, dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    return np.einsum("hqk,khf->qhf", weights, v).reshape(length, -1)


def gpt2(config, w, tokens):
    def norm(x, name):
        deviation = np.sqrt(x.var(-1, keepdims=True) + config["layer_norm_epsilon"])
        return (x - x.mean(-1, keepdims=True)) / deviation * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    table = w["transformer.wte.weight"]
    x = table[tokens] + w["transformer.wpe.weight"][: len(tokens)]
    for layer in range(config["n_layer"]):
        at = f"transformer.h.{layer}"
        qkv = linear(norm(x, f"{at}.ln_1"), f"{at}.attn.c_attn")
        q, k, v = qkv.reshape(len(tokens), 3, config["n_head"], -1).swapaxes(0, 1)
        scale = q.shape[-1] ** -0.5 if config.get("scale_attn_weights", True) else 1
        if config.get("scale_attn_by_inverse_layer_idx"):
            scale /= layer + 1
        x = x + linear(attention(q, k, v, scale), f"{at}.attn.c_proj")
        inner = linear(norm(x, f"{at}.ln_2"), f"{at}.mlp.c_fc")
        x = x + linear(ACTIVATIONS[config["activation_function"]](inner), f"{at}.mlp.c_proj")
    return norm(x, "transformer.ln_f") @ w.get("lm_head.weight", table).T


def radians_a_position(config, size):
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    base = rope.get("rope_theta", config.get("rope_theta", 10000))
    speeds = float(base) ** -(np.arange(0, size, 2) / size)
    if rope.get("rope_type") != "llama3":
        return speeds / rope.get("factor", 1)
    turns = speeds * rope["original_max_position_embeddings"] / (2 * np.pi)
    band = [rope["low_freq_factor"], rope["high_freq_factor"]]
    return speeds * np.interp(turns, band, [1 / rope["factor"], 1])


def llama(config, w, tokens):
    size = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    turn = np.exp(1j * np.outer(np.arange(len(tokens)), radians_a_position(config, size)))[:, None]

    def norm(x, name):
        root = np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"])
        return x / root * w[f"{name}.weight"]

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def rotate(x):
        pairs = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * turn
        return np.concatenate([pairs.real, pairs.imag], -1)

    table = w["model.embed_tokens.weight"]
    x = table[tokens]
    for layer in range(config["num_hidden_layers"]):
        at = f"model.layers.{layer}"
        h = norm(x, f"{at}.input_layernorm")
        q, k, v = (linear(h, f"{at}.self_attn.{n}_proj").reshape(len(x), -1, size) for n in "qkv")
        x = x + linear(attention(rotate(q), rotate(k), v, size**-0.5), f"{at}.self_attn.o_proj")
        h = norm(x, f"{at}.post_attention_layernorm")
        gate, up = linear(h, f"{at}.mlp.gate_proj"), linear(h, f"{at}.mlp.up_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{at}.mlp.down_proj")
    return norm(x, "model.norm") @ w.get("lm_head.weight", table).T


def logits(config, tensors, tokens):
    """(position, vocabulary)."""
    weights = {name: tensor.astype(np.float64) for name, tensor in tensors.items()}
    return (gpt2 if config["model_type"] == "gpt2" else llama)(config, weights, list(tokens))


def greedy(config, tensors, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits(config, tensors, tokens)[-1].argmax()))
    return tokens[len(prompt) :]
