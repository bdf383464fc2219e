"""A program whose children, of every kind, import MLX and send an array back."""

import multiprocessing
import pickle
import subprocess
import sys

CHILD = "import children, pickle, sys; sys.stdout.buffer.write(pickle.dumps(children.work()))"


def work():
    import mlx.core as mx

    return mx.arange(3) * 2, mx.__name__, mx.get_memory_limit()


if __name__ == "__main__":
    results = {}
    for method in ("fork", "spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            results[method] = pool.apply(work)
    sent = subprocess.check_output([sys.executable, "-c", CHILD], cwd=sys.path[0])
    results["subprocess"] = pickle.loads(sent)
    for method, (array, *facts) in results.items():
        print(method, array.tolist(), *facts)
