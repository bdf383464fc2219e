"""The architectures of models.py at their published sizes, as mlx-lm's configurations."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Architecture:
    config: dict[str, Any]
    bits: int = 16
    mode: str = "affine"


def decoder(
    kind: str, layers: int, widths: tuple[int, int], heads: tuple[int, int, int], **more: Any
) -> dict[str, Any]:
    """`widths` are of the residual and the MLP. `heads` are queries' and keys', and their size."""
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": widths[0],
        "intermediate_size": widths[1],
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "head_dim": heads[2],
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "max_position_embeddings": 65536,
    } | more


TIED: dict[str, Any] = {"tie_word_embeddings": True}
SMOLLM2 = decoder("llama", 30, (576, 1536), (9, 3, 64), vocab_size=49152, **TIED)
QWEN3 = decoder("qwen3", 28, (1024, 3072), (16, 8, 128), vocab_size=151936, **TIED)
LLAMA_1B = decoder("llama", 16, (2048, 8192), (32, 8, 64), vocab_size=128256, **TIED)
LLAMA_8B = decoder("llama", 32, (4096, 14336), (32, 8, 128), vocab_size=128256)
QWEN3_MOE = decoder("qwen3_moe", 48, (2048, 6144), (32, 4, 128), vocab_size=151936) | {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "norm_topk_prob": True,
}
QWEN3_5 = decoder("qwen3_5_text", 32, (2560, 9216), (16, 4, 256), vocab_size=248320, **TIED) | {
    "linear_num_value_heads": 32,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "full_attention_interval": 4,
}
GEMMA3 = decoder("gemma3_text", 34, (2560, 10240), (8, 4, 256), vocab_size=262208) | {
    "sliding_window": 1024,
    "sliding_window_pattern": 6,
}
GEMMA2 = decoder("gemma2", 42, (3584, 14336), (16, 8, 256), vocab_size=256000)
GPT_OSS = decoder("gpt_oss", 24, (2880, 2880), (64, 8, 64), vocab_size=201088) | {
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
}
MOONLIGHT = decoder("deepseek_v3", 27, (2048, 11264), (16, 16, 128), vocab_size=163840) | {
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
    "first_k_dense_replace": 1,
    "q_lora_rank": None,
}
OLMOE = decoder("olmoe", 16, (2048, 1024), (16, 16, 128), vocab_size=50304) | {
    "num_experts": 64,
    "num_experts_per_tok": 8,
}
PHI3 = decoder("phi3", 32, (3072, 8192), (32, 32, 96), vocab_size=32064)

MAMBA = {"vocab_size": 50280, "conv_kernel": 4, "use_bias": False, "use_conv_bias": True} | TIED
MAMBA1 = decoder("mamba", 64, (2560, 5120), (0, 0, 0), state_size=16, time_step_rank=160, **MAMBA)
MAMBA2 = decoder("mamba2", 64, (2560, 5120), (0, 0, 64), state_size=128, **MAMBA) | {
    "num_heads": 80,
    "n_groups": 1,
    "layer_norm_epsilon": 1e-5,
    "time_step_limit": (0.0, 100.0),
    "time_step_rank": 160,
}
GRANITE_HYBRID = decoder("granitemoehybrid", 40, (2048, 8192), (32, 8, 64), **TIED) | {
    "vocab_size": 100352,
    "layer_types": ["attention" if layer % 10 == 5 else "mamba" for layer in range(40)],
    "position_embedding_type": "nope",
    "attention_bias": False,
    "attention_multiplier": 1 / 64,
    "embedding_multiplier": 12,
    "residual_multiplier": 0.22,
    "logits_scaling": 8,
    "mamba_n_heads": 64,
    "mamba_d_head": 64,
    "mamba_d_state": 128,
    "mamba_d_conv": 4,
    "mamba_n_groups": 1,
    "mamba_conv_bias": True,
    "mamba_proj_bias": False,
}
RWKV7 = decoder("rwkv7", 24, (2048, 8192), (0, 0, 64), vocab_size=65536, norm_eps=1e-5) | {
    "a_low_rank_dim": 96,
    "v_low_rank_dim": 64,
    "gate_low_rank_dim": 256,
    "decay_low_rank_dim": 96,
}

ARCHITECTURES = {
    "smollm2": Architecture(SMOLLM2),
    "smollm2-4bit": Architecture(SMOLLM2, 4),
    "qwen3-0.6b": Architecture(QWEN3),
    "llama-1b": Architecture(LLAMA_1B),
    "llama-8b": Architecture(LLAMA_8B),
    "llama-8b-4bit": Architecture(LLAMA_8B, 4),
    "qwen3_moe-4bit": Architecture(QWEN3_MOE, 4),
    # Three of four layers are recurrent.
    "qwen3_5-4b": Architecture({"model_type": "qwen3_5", "text_config": QWEN3_5}),
    # Nine of ten are Mamba-2's.
    "granite4-h-3b": Architecture(GRANITE_HYBRID),
    # No attention at all.
    "mamba2-2.7b": Architecture(MAMBA2),
    "mamba-2.8b": Architecture(MAMBA1),
    "rwkv7-1.5b": Architecture(RWKV7),
    # Sliding windows, and heads of 256.
    "gemma3-4b": Architecture(GEMMA3),
    # Attention that is written out, with capped scores.
    "gemma2-9b-8bit": Architecture(GEMMA2, 8),
    # Sinks, short windows, and experts with biases.
    "gpt_oss-20b-mxfp4": Architecture(GPT_OSS, 4, "mxfp4"),
    # Latent attention and shared experts, as in DeepSeek-V3.
    "moonlight-16b-4bit": Architecture(MOONLIGHT, 4),
    # Experts that are not quantized.
    "olmoe-7b": Architecture(OLMOE),
    # Joined projections, heads of 96, and codes that straddle words.
    "phi3-mini-6bit": Architecture(PHI3, 6),
}
