"""transformers' side of the generation benchmark. Reads pickled cases from standard input."""

import copy
import pickle
import sys
import time
from typing import Any

import numpy as np
import torch
import transformers

from generation_cases import SHAPES, Case, tokens_per_second


class Clock:
    """A streamer that notes when each token reaches the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]  # The first call hands over the prompt.


def load(case: Case, device: str) -> Any:
    dtype = getattr(torch, case.dtype)
    models = transformers.AutoModelForCausalLM
    if case.name not in SHAPES:
        return models.from_pretrained(case.folder, dtype=dtype).to(device)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(SHAPES[case.name]))
    with torch.device(device):
        model = models.from_config(config, dtype=dtype)
    # Biases start at 0 and norms at 1, where leaving them out would change nothing.
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(case.folder, max_shard_size="2GB")
    return model


def run(case: Case) -> None:
    device = "cuda" if case.device == "gpu" else "cpu"
    model = load(case, device).eval()
    # No end token and no sampling, whatever the checkpoint suggests.
    model.generation_config = transformers.GenerationConfig(max_new_tokens=case.token_count)
    prompt = torch.tensor([case.prompt], device=device)

    def generate(**options: Any) -> Any:
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)

    def arrival_times() -> list[float]:
        clock = Clock()
        generate(streamer=clock)
        return clock.times

    result = generate(return_dict_in_generate=True, output_logits=True)
    np.savez(
        case.reference,
        tokens=result.sequences[0, len(case.prompt) :].cpu().numpy(),
        logits=torch.cat(result.logits).float().cpu().numpy(),
        tokens_per_second=tokens_per_second(arrival_times, case.repeats),
    )


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    print(f"transformers {transformers.__version__}, PyTorch {torch.__version__}", flush=True)
    for case in pickle.load(sys.stdin.buffer):
        run(case)


if __name__ == "__main__":
    main()
