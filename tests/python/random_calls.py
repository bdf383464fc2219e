"""Calls of `random`. Run with MLX installed, this records its results in random_recorded.json."""

import json
from pathlib import Path

RECORD = Path(__file__).with_name("random_recorded.json")

CALLS = {
    "split": lambda mx, r: r.split(r.key(2**40 + 7), 3),
    "uniform": lambda mx, r: r.uniform(shape=(37,)),
    "uniform, one": lambda mx, r: r.uniform(),
    "uniform, keyed": lambda mx, r: r.uniform(
        mx.array([0, 1]), 5, (3, 2), key=r.split(r.key(1))[1]
    ),
    "uniform, float16": lambda mx, r: r.uniform(0.1, 0.7, (6,), mx.float16),
    "uniform, bfloat16": lambda mx, r: r.uniform(-3, 3, (6,), mx.bfloat16),
    "second call": lambda mx, r: [r.uniform(), r.uniform(shape=(2,))][1],
    "state": lambda mx, r: [r.normal(), r.state[0]][1],
    "normal": lambda mx, r: r.normal((2, 9)),
    "normal, float16": lambda mx, r: r.normal((6,), mx.float16, 1.5, 0.3),
    "normal, complex": lambda mx, r: mx.imag(r.normal((5,), mx.complex64)),
    "truncated_normal": lambda mx, r: r.truncated_normal(mx.array([-1.0, 0.0]), 2, (4, 2)),
    "gumbel": lambda mx, r: r.gumbel((7,)),
    "laplace": lambda mx, r: r.laplace((7,), loc=1, scale=2),
    "randint": lambda mx, r: r.randint(-5, mx.array([3, 100]), (9, 2)),
    "randint, empty range": lambda mx, r: r.randint(5, 2, (3,), mx.uint8),
    "randint, bool": lambda mx, r: r.randint(0, 2, (9,), mx.bool_),
    "bernoulli": lambda mx, r: r.bernoulli(mx.array([0, 0.3, 1]), (8, 3)),
    "categorical, scalar": lambda mx, r: r.categorical(mx.arange(5) / 9),
    "categorical, one": lambda mx, r: r.categorical(mx.arange(50)[None] / 30, num_samples=12),
    "categorical, rows": lambda mx, r: r.categorical(mx.arange(24).reshape(4, 6) / 9),
    "categorical, columns": lambda mx, r: r.categorical(
        mx.arange(24).reshape(4, 6) / 30, 0, (3, 6)
    ),
    "categorical, samples": lambda mx, r: r.categorical(
        mx.arange(8).reshape(2, 4) / 9, num_samples=5
    ),
    "permutation": lambda mx, r: r.permutation(21),
    "permutation of columns": lambda mx, r: r.permutation(mx.arange(12).reshape(2, 6), 1),
}


def result_of(mx, name):
    mx.random.seed(11)
    return CALLS[name](mx, mx.random)


if __name__ == "__main__":
    import mlx.core

    rows = {"source": f"MLX {mlx.core.__version__} on the CPU"}
    for name in CALLS:
        result = result_of(mlx.core, name)
        rows[name] = [str(result.dtype), result.tolist()]
    lines = (f"  {json.dumps(name)}: {json.dumps(row)}" for name, row in rows.items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
