"""What the two sides of the generation benchmark tell each other."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# The published sizes of each model, as arguments of transformers' configs.
SHAPES: dict[str, dict[str, Any]] = {
    "gpt2-shape": {"model_type": "gpt2"},
    "smollm2-shape": {  # SmolLM2-135M
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 100000.0,
        "tie_word_embeddings": True,
    },
    "qwen2-shape": {  # Qwen2-0.5B
        "model_type": "qwen2",
        "vocab_size": 151936,
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_hidden_layers": 24,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32768,
        "rope_theta": 1000000.0,
        "tie_word_embeddings": True,
    },
    "llama-8b-shape": {  # Llama-3-8B
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
    },
    "llama-shape": {  # Llama-3.2-1B
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        "tie_word_embeddings": True,
    },
}


@dataclass
class Case:
    name: str
    dtype: str
    device: str
    folder: str  # For a shape, transformers' side writes the checkpoint here.
    prompt: list[int]
    token_count: int
    repeats: int
    reference: str  # transformers' side writes its tokens, logits and speed here, as .npz.


def tokens_per_second(arrival_times: Callable[[], list[float]], repeats: int) -> float:
    """The median over some generations. The first token's time is the prompt's, and is left out."""
    runs = (arrival_times() for _ in range(repeats))
    return statistics.median((len(times) - 1) / (times[-1] - times[0]) for times in runs)
