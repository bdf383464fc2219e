"""Times work under a limit that it would not fit as it stands.

    pressure.py --device cpu|gpu train distances lora stream experts

train      the yardstick's train_step, under half of its peak
distances  nearest neighbours of 50,000 points among as many, under 256 MiB
lora       mlx-lm's trainer, with 4-bit weights and 2,048 tokens
stream     mlx-lm decoding with spilling on, under half of the weights
experts    the same for a mixture of experts, under a third

Models have real architectures and seeded weights, and are smaller on the CPU.
"""

import argparse
import contextlib
import ctypes
import gc
import importlib
import io
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import ferrule
import ferrule.core as mx
from ferrule import memory, nn, optimizers, utils
from ferrule.memory import format_size
from frameworks import Mlx
from generation_cases import SHAPES
from workloads import Workloads

# Qwen3-30B-A3B, but for the number of layers and the vocabulary.
EXPERTS = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "vocab_size": 16384,
    "max_position_embeddings": 4096,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}


def timed(make: Callable[[], Any], repeats: int = 5) -> tuple[float, int, Any]:
    """The least seconds after a first run, the peak, and the last result."""
    times = []
    for _ in range(repeats + 1):
        result = None
        memory.reset_peak_memory()
        start = time.perf_counter()
        result = make()
        mx.eval(result)
        times.append(time.perf_counter() - start)
    return min(times[1:]), memory.peak_memory(), result


def train(gpu: bool) -> None:
    step = Workloads(Mlx("ferrule", "gpu" if gpu else "cpu"), gpu, 0).train_step()
    seconds, peak, result = timed(step)
    expected = [np.array(gradient.astype(mx.float32)) for gradient in result[1]]
    del result
    predicted = memory.predict(step()).peak
    with memory.limit(peak // 2):
        tight_predicted = memory.predict(step()).peak
        tight_seconds, tight_peak, result = timed(step)
    error = max(
        float(np.linalg.norm(np.array(found.astype(mx.float32)) - wanted) / np.linalg.norm(wanted))
        for found, wanted in zip(result[1], expected, strict=True)
    )
    print(f"  free: {seconds * 1e3:.1f} ms, {format_size(peak)} ({predicted / peak:.4f} predicted)")
    print(
        f"  half: {tight_seconds * 1e3:.1f} ms, {format_size(tight_peak)} "
        f"({tight_predicted / tight_peak:.4f} predicted), {tight_seconds / seconds:.2f} times; "
        f"the worst gradient is off by {error:.1e} of its norm"
    )


def distances(gpu: bool) -> None:
    ours, theirs = np.random.default_rng(0).standard_normal((2, 50_000, 16), np.float32)
    x, y = mx.array(ours), mx.array(theirs)
    with memory.limit("256MiB"):
        seconds, peak, found = timed(lambda: ((x[:, None] - y[None]) ** 2).sum(-1).min(1), 1)
    wanted = ((ours[::500, None] - theirs[None]) ** 2).sum(-1).min(1)
    error = np.abs(np.array(found)[::500] - wanted).max()
    print(f"  {seconds:.2f} s, {format_size(peak)}; off by {error:.1e} in 100 rows")


def mlx_lm(name: str) -> Any:
    ferrule.stand_in_for_mlx()
    return importlib.import_module(f"mlx_lm.{name}")


def unloaded_model(config: dict[str, Any]) -> Any:
    module = mlx_lm(f"models.{config['model_type']}")
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(config))
    model.set_dtype(mx.bfloat16)
    return model


def lora(gpu: bool) -> None:
    config = (
        SHAPES["llama-8b-shape"] if gpu else SHAPES["smollm2-shape"] | {"num_hidden_layers": 16}
    )
    model, trainer = unloaded_model(config), mlx_lm("tuner.trainer")
    nn.quantize(model, bits=4)
    for _, weight in utils.tree_flatten(model.parameters()):
        mx.eval(weight)
    model.freeze()
    settings = {"rank": 8, "dropout": 0.0, "scale": 20.0}
    mlx_lm("tuner.utils").linear_to_lora_layers(model, 16, settings)
    start = model.trainable_parameters()
    tokens = np.random.default_rng(0).integers(0, config["vocab_size"], (4, 2048)).tolist()

    def run(batch: int) -> tuple[float, int, float]:
        reports: list[dict[str, float]] = []
        callback = argparse.Namespace(on_train_loss_report=reports.append)
        model.update(start)
        memory.reset_peak_memory()
        np.random.seed(0)
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            arguments = trainer.TrainingArgs(
                batch, 4 if gpu else 2, steps_per_report=1, adapter_file=f"{folder}/a.safetensors"
            )
            data = [(row, 0) for row in tokens]
            trainer.train(
                model, optimizers.Adam(1e-5), data, None, arguments, training_callback=callback
            )
        rate = max(report["iterations_per_second"] for report in reports)
        return 1 / rate, memory.peak_memory(), reports[-1]["train_loss"]

    for batch in (1, 4) if gpu else (1,):
        free = run(batch)
        with memory.limit("12GiB" if gpu else free[1] // 3):
            tight = run(batch)
        for name, (seconds, peak, loss) in (("free", free), ("tight", tight)):
            print(
                f"  batch {batch}, {name}: {seconds:.3f} s a step ({seconds / free[0]:.2f} times), "
                f"{format_size(peak)}, loss {loss:.4f}"
            )


def checkpoint_tensors(config: dict[str, Any]) -> Iterator[tuple[str, mx.array]]:
    """Lazy, and named as they are published: each expert by itself."""
    for name, weight in utils.tree_flatten(unloaded_model(config).parameters()):
        if "embed_tokens" in name:  # Or every token would pick the same experts.
            yield name, weight * weight.shape[1]
        elif "switch_mlp" not in name:
            yield name, weight
        else:
            for number in range(weight.shape[0]):
                yield name.replace("switch_mlp", f"experts.{number}"), weight[number]


def write_checkpoint(config: dict[str, Any], folder: Path) -> dict[str, int]:
    """Returns each tensor's bytes. They go one by one, so that they are never all in memory."""
    tensors = list(checkpoint_tensors(config))
    sizes, entries, end = {name: tensor.nbytes for name, tensor in tensors}, {}, 0
    for name, tensor in tensors:
        start, end = end, end + tensor.nbytes
        entries[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 16 + 8)
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        tensors.reverse()
        while tensors:
            file.write(np.asarray(tensors.pop()[1].view(mx.uint8)).data)
    return sizes


def decode(folder: Path, count: int) -> tuple[list[int], float, float]:
    """The tokens, and for the later half, the seconds and the bytes fetched for each."""
    model = mlx_lm("utils").load_model(folder)[0]
    mx.random.seed(0)

    def sampler(logits: mx.array) -> mx.array:
        """Greedy decoding with seeded weights would repeat one token, and so its experts."""
        return mx.random.categorical(2 * logits.astype(mx.float32))

    generate_step = mlx_lm("generate").generate_step
    steps = generate_step(mx.arange(4), model, max_tokens=count + 1, sampler=sampler)
    marks = [(token, time.perf_counter(), ferrule.counters().bytes_fetched) for token, _ in steps]
    (_, start, before), (_, end, after) = marks[count // 2 - 1], marks[count - 1]
    half = count - count // 2
    return [mark[0] for mark in marks], (end - start) / half, (after - before) / half


def decode_under(folder: Path, limit: int, count: int) -> tuple[float, float]:
    expected, free_seconds, _ = decode(folder, count)
    gc.collect()
    previous = memory.set_spill(True)
    with memory.limit(limit):
        memory.reset_peak_memory()
        before = ferrule.counters().bytes_spilled
        tokens, seconds, fetched = decode(folder, count)
    memory.set_spill(previous)
    print(
        f"  {1 / seconds:.2f} tokens/s under {format_size(limit)} ({1 / free_seconds:.1f} free), "
        f"{'the same' if tokens == expected else 'OTHER'} tokens, {format_size(int(fetched))} "
        f"fetched for each, {format_size(ferrule.counters().bytes_spilled - before)} written out"
    )
    return seconds, fetched


def upload_bandwidth() -> float:
    """Of the driver's own copy from page-locked memory."""
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if status := getattr(driver, name)(*arguments):
            raise RuntimeError(f"{name} gave {status}")

    context, host, device = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    size = ctypes.c_size_t(1 << 30)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuMemHostAlloc", ctypes.byref(host), size, 0)
    call("cuMemAlloc_v2", ctypes.byref(device), size)
    times = []
    for _ in range(5):
        start = time.perf_counter()
        call("cuMemcpyHtoD_v2", device, host, size)
        times.append(time.perf_counter() - start)
    call("cuMemFree_v2", device)
    call("cuMemFreeHost", host)
    return size.value / min(times)


def stream(gpu: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        sizes = write_checkpoint(SHAPES["llama-8b-shape" if gpu else "smollm2-shape"], Path(folder))
        total = sum(sizes.values())
        seconds, _ = decode_under(Path(folder), total // 2, 12)
    if gpu:
        bandwidth = upload_bandwidth()
        # Of the table of embeddings, a step reads one row.
        absent = total - sizes["model.embed_tokens.weight"] - total // 2
        print(
            f"  {absent / bandwidth / seconds:.0%} of what {bandwidth / 1e9:.1f} GB/s allows for "
            f"the {format_size(absent)} that a step reads beyond the limit"
        )


def experts(gpu: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        sizes = write_checkpoint(EXPERTS | {"num_hidden_layers": 4 if gpu else 2}, Path(folder))
        _, fetched = decode_under(Path(folder), sum(sizes.values()) // 3, 32)
    shares = {"experts": 8 / 128, "embed_tokens": 0}
    used = sum(
        size * next((share for part, share in shares.items() if part in name), 1)
        for name, size in sizes.items()
    )
    print(f"  that is {fetched / used:.2f} times the {format_size(int(used))} that a token uses")


def main() -> None:
    cases = {case.__name__: case for case in (train, distances, lora, stream, experts)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="+", choices=cases)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    options = parser.parse_args()
    mx.set_default_device(getattr(mx, options.device))
    for name in options.cases:
        print(name, flush=True)
        cases[name](options.device == "gpu")


if __name__ == "__main__":
    main()
