"""Times work under a limit that it would not fit as it stands.

    pressure.py --device cpu|gpu [--share N] train distances lora long_lora adamw stream experts

train      the yardstick's train_step, under half of its peak
distances  nearest neighbours of 50,000 points among as many, under 256 MiB
lora       mlx-lm's trainer, with 4-bit weights and 2,048 tokens
long_lora  the same with 32,768 tokens and spilling on, under 12 GiB (on a GPU)
adamw      distilgpt2 with AdamW and spilling on, under 400 MiB
stream     mlx-lm decoding with spilling on, under half of the weights
experts    the same for a mixture of experts: at 4 bits under 6 GiB, or on the CPU under a third

Models have real architectures and seeded weights, and are smaller on the CPU. With --share,
those that spill on a GPU have one Nth of their layers and vocabulary, and of the limit.
"""

import argparse
import contextlib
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

# Qwen3-30B-A3B.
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
    "num_hidden_layers": 48,
    "vocab_size": 151936,
    "max_position_embeddings": 4096,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
DISTILGPT2: dict[str, Any] = {
    "model_type": "gpt2",
    "n_ctx": 1024,
    "n_embd": 768,
    "n_head": 12,
    "n_layer": 6,
    "n_positions": 1024,
    "layer_norm_epsilon": 1e-5,
    "vocab_size": 50257,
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


def train(gpu: bool, _share: int) -> None:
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


def distances(_gpu: bool, _share: int) -> None:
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


def smaller(config: dict[str, Any], share: int) -> dict[str, Any]:
    return config | {name: config[name] // share for name in ("num_hidden_layers", "vocab_size")}


@contextlib.contextmanager
def spilling_under(limit: int) -> Iterator[None]:
    previous = memory.set_spill(True)
    with memory.limit(limit):
        memory.reset_peak_memory()
        yield
    memory.set_spill(previous)


def lora_trainer(
    config: dict[str, Any], length: int
) -> Callable[[int, int], tuple[float, int, float]]:
    """From a batch size and a count of steps to the least seconds of one, the peak and the loss."""
    model, trainer = unloaded_model(config), mlx_lm("tuner.trainer")
    nn.quantize(model, bits=4)
    for _, weight in utils.tree_flatten(model.parameters()):
        mx.eval(weight)
    model.freeze()
    settings = {"rank": 8, "dropout": 0.0, "scale": 20.0}
    layers = 16 if length <= 2048 else config["num_hidden_layers"]
    mlx_lm("tuner.utils").linear_to_lora_layers(model, layers, settings)
    start = model.trainable_parameters()
    tokens = np.random.default_rng(0).integers(0, config["vocab_size"], (4, length)).tolist()

    def run(batch: int, steps: int) -> tuple[float, int, float]:
        reports: list[dict[str, float]] = []
        callback = argparse.Namespace(on_train_loss_report=reports.append)
        model.update(start)
        memory.reset_peak_memory()
        np.random.seed(0)
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            arguments = trainer.TrainingArgs(
                batch,
                steps,
                steps_per_report=1,
                max_seq_length=length,
                adapter_file=f"{folder}/a.safetensors",
            )
            data = [(row, 0) for row in tokens]
            trainer.train(
                model, optimizers.Adam(1e-5), data, None, arguments, training_callback=callback
            )
        rate = max(report["iterations_per_second"] for report in reports)
        return 1 / rate, memory.peak_memory(), reports[-1]["train_loss"]

    return run


def lora(gpu: bool, _share: int) -> None:
    config = (
        SHAPES["llama-8b-shape"] if gpu else SHAPES["smollm2-shape"] | {"num_hidden_layers": 16}
    )
    run, steps = lora_trainer(config, 2048), 4 if gpu else 2
    for batch in (1, 4) if gpu else (1,):
        free = run(batch, steps)
        with memory.limit("12GiB" if gpu else free[1] // 3):
            tight = run(batch, steps)
        for name, (seconds, peak, loss) in (("free", free), ("tight", tight)):
            print(
                f"  batch {batch}, {name}: {seconds:.3f} s a step ({seconds / free[0]:.2f} times), "
                f"{format_size(peak)}, loss {loss:.4f}"
            )


def moved_since(before: Any, steps: int) -> str:
    now = ferrule.counters()
    fetched, spilled = (
        now.bytes_fetched - before.bytes_fetched,
        now.bytes_spilled - before.bytes_spilled,
    )
    return (
        f"{format_size(fetched // steps)} fetched and {format_size(spilled // steps)} written out"
    )


def long_lora(_gpu: bool, share: int) -> None:
    with spilling_under((12 << 30) // share):
        run = lora_trainer(smaller(SHAPES["llama-8b-shape"], share), 32768 // share)
        before = ferrule.counters()
        seconds, peak, loss = run(1, 2)
    print(
        f"  {seconds:.2f} s a step, {format_size(peak)}, loss {loss:.4f}; {moved_since(before, 2)}"
    )


def adamw(_gpu: bool, _share: int) -> None:
    tokens = mx.random.randint(0, DISTILGPT2["vocab_size"], (2, 129), key=mx.random.key(0))

    def run() -> str:
        model, optimizer = unloaded_model(DISTILGPT2), optimizers.AdamW(1e-4)
        model.set_dtype(mx.float32)
        mx.eval(model.parameters())

        def loss_of() -> mx.array:
            return nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:], reduction="mean")

        for _ in range(3):
            start, before = time.perf_counter(), ferrule.counters()
            loss, gradients = nn.value_and_grad(model, loss_of)()
            optimizer.update(model, gradients)
            mx.eval(loss, model.parameters(), optimizer.state)
        seconds = time.perf_counter() - start
        return f"{seconds:.3f} s a step, loss {loss.item():.4f}; {moved_since(before, 1)}"

    print("  free:", run())
    gc.collect()
    with spilling_under(400 << 20):
        print("  tight:", run())


def checkpoint_tensors(config: dict[str, Any]) -> Iterator[tuple[str, mx.array]]:
    """Lazy, and named as they are published: unless they are quantized, each expert by itself."""
    model = unloaded_model(config)
    table = model.model.embed_tokens
    table.weight *= table.weight.shape[1]  # Or every token would pick the same experts.
    if is_quantized := "quantization" in config:
        nn.quantize(model, **config["quantization"])
    for name, weight in utils.tree_flatten(model.parameters()):
        if is_quantized or "switch_mlp" not in name:
            yield name, weight
        else:
            for number in range(weight.shape[0]):
                yield name.replace("switch_mlp", f"experts.{number}"), weight[number]


def write_checkpoint(config: dict[str, Any], folder: Path) -> int:
    """Returns their bytes. The tensors go one by one, so that they are never all in memory."""
    tensors = list(checkpoint_tensors(config))
    entries, end = {}, 0
    for name, tensor in tensors:
        start, end = end, end + tensor.nbytes
        dtype = "U32" if tensor.dtype == mx.uint32 else "BF16"
        entries[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 16 + 8)
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        tensors.reverse()
        while tensors:
            file.write(np.asarray(tensors.pop()[1].view(mx.uint8)).data)
    return end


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


def decode_under(config: dict[str, Any], limit_for: Callable[[int], int], count: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        total = write_checkpoint(config, folder)
        expected, free_seconds, _ = decode(folder, count)
        gc.collect()
        with spilling_under(limit := limit_for(total)):
            before = ferrule.counters().bytes_spilled
            tokens, seconds, fetched = decode(folder, count)
    same = next((i for i in range(count) if tokens[i] != expected[i]), count)
    print(
        f"  {1 / seconds:.2f} tokens/s with {format_size(total)} under {format_size(limit)} "
        f"({1 / free_seconds:.1f} free), the first {same} of {count} tokens the same, "
        f"{format_size(int(fetched))} fetched for each, "
        f"{format_size(ferrule.counters().bytes_spilled - before)} written out"
    )


def stream(gpu: bool, share: int) -> None:
    config = smaller(SHAPES["llama-8b-shape"], share) if gpu else SHAPES["smollm2-shape"]
    decode_under(config, lambda total: total // 2, 24)


def experts(gpu: bool, share: int) -> None:
    if gpu:
        config = smaller(EXPERTS, share) | {"quantization": {"group_size": 64, "bits": 4}}
        decode_under(config, lambda _: (6 << 30) // share, 128)
    else:
        config = EXPERTS | {"num_hidden_layers": 2, "vocab_size": 16384}
        decode_under(config, lambda total: total // 3, 32)


def main() -> None:
    cases = {
        case.__name__: case for case in (train, distances, lora, long_lora, adamw, stream, experts)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="+", choices=cases)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--share", type=int, default=1)
    options = parser.parse_args()
    mx.set_default_device(getattr(mx, options.device))
    for name in options.cases:
        print(name, flush=True)
        cases[name](options.device == "gpu", options.share)


if __name__ == "__main__":
    main()
