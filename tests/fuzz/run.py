"""Fuzzes each parser, from sound inputs that NumPy, `gguf` and ferrule write. `make fuzz` runs it.

An input that shows a fault is left in FOLDER/findings/. Once that is mended, move it to
tests/fuzz/findings/PARSER/, where the C++ tests replay it.
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy

import ferrule.core as mx
from drawing import Draw
from drawn_calls import DRAWS

ARRAYS = [np.arange(6).reshape(2, 3).astype(code) for code in ("?", "u1", "f2", "i4", "f8")]
NAMED = {f"a{i}": array for i, array in enumerate(ARRAYS)}


def written(save, *arguments, **options):
    save(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


def npy():
    others = [np.ones((2, 3), ">c16", order="F"), np.ones((0, 2), ">i2"), np.float32(1)]
    return [written(np.save, array) for array in ARRAYS + others]


def npz():
    for save in (np.savez, np.savez_compressed):
        yield written(save, **NAMED)
    for save in (mx.savez, mx.savez_compressed):
        yield written(save, a=mx.ones((3, 2)))


def safetensors_files():
    return [safetensors.numpy.save(NAMED, {"note": "text"}), safetensors.numpy.save({})]


def gguf_files():
    for kind, (_, block_bytes) in gguf.GGML_QUANT_SIZES.items():
        with tempfile.NamedTemporaryFile() as file:
            order = gguf.GGUFEndian.BIG if kind.name == "I16" else gguf.GGUFEndian.LITTLE
            writer = gguf.GGUFWriter(file.name, "llama", endianess=order)
            writer.add_custom_alignment(16)
            writer.add_array("words", ["a", "bc"])
            writer.add_array("nested", [[1, 2], [3]])
            writer.add_tensor("x.weight", np.ones((2, block_bytes), np.uint8), raw_dtype=kind)
            writer.add_tensor("y", np.ones(3, np.float32))
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
            writer.close()
            yield Path(file.name).read_bytes()


def traces_of(function, *arrays):
    file = io.BytesIO(written(mx.export_function, function, *arrays))
    return mx.load(file, return_metadata=True)[1]["traces"].encode()


def traces():
    """Of every op that can be exported."""
    for name, draw in DRAWS.items():
        call = draw(Draw(name, 0))
        operands = call.operands()

        def function(*arrays, call=call, operands=operands):
            return call.run(mx, zip(operands, arrays, strict=True))

        try:
            yield traces_of(function, *(operand.build(mx) for operand in operands))
        except ValueError:
            continue
    x, weight = mx.ones((1, 2, 3, 32)), mx.arange(6.0).reshape(2, 3)
    mx.eval(weight)
    yield traces_of(lambda a: a @ weight + mx.random.normal((3,)), mx.ones(2))
    yield traces_of(
        mx.grad(lambda q: mx.fast.scaled_dot_product_attention(q, q, q, scale=1).sum()), x
    )
    packed = mx.quantize(mx.ones((4, 32)), group_size=32)
    yield traces_of(lambda *arrays: mx.quantized_matmul(*arrays, group_size=32), x, *packed)


SEEDS = {
    "function": traces,
    "gguf": gguf_files,
    "npy": npy,
    "npz": npz,
    "safetensors": safetensors_files,
    "size": lambda: [b"8GiB", b" 1.5 gb", b"80%", b"1e9 bytes"],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fuzzer", type=Path)
    parser.add_argument("folder", type=Path, help="for the inputs, the logs and the findings")
    parser.add_argument("--seconds", type=int, default=600, help="for each parser")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--only", choices=SEEDS, action="append")
    options = parser.parse_args()
    (options.folder / "findings").mkdir(parents=True, exist_ok=True)

    def fuzz(name):
        corpus = options.folder / name
        corpus.mkdir(exist_ok=True)
        for number, seed in enumerate(SEEDS[name]()):
            (corpus / f"seed-{number}").write_bytes(seed)
        limits = [f"-max_total_time={options.seconds}", "-max_len=8192", "-timeout=60"]
        findings = f"-artifact_prefix={options.folder}/findings/{name}-"
        variables = {"FUZZ_PARSER": name, "FERRULE_DEVICE": "cpu", "FERRULE_THREADS": "1"}
        log = corpus.with_suffix(".log")
        with log.open("w") as file:
            command = [options.fuzzer, *limits, findings, corpus]
            status = subprocess.run(command, env=os.environ | variables, stderr=file).returncode
        last = log.read_text(errors="replace").splitlines()[-1]
        print(f"{name}: {f'failed, see {log}' if status else last}", flush=True)
        return status

    with ThreadPoolExecutor(options.jobs) as pool:
        return int(any(list(pool.map(fuzz, options.only or SEEDS))))


if __name__ == "__main__":
    sys.exit(main())
