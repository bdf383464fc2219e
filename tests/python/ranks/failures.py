"""Rank 1 fails in the way that is named, while rank 0 waits for it."""

import os
import signal
import sys

from checking import assert_refused

import ferrule.core as mx
from ferrule import nn
from ferrule.core import distributed as d

way = sys.argv[1]
if way == "raise beside mpi4py":
    from mpi4py import MPI

    assert MPI.COMM_WORLD.allreduce(1) == d.all_sum(1).item() == 2
if way == "never join" and "1" in (os.getenv("OMPI_COMM_WORLD_RANK"), os.getenv("PMI_RANK")):
    signal.pause()

world = d.init()
rank = world.rank()
mx.eval(d.all_sum(1))

if way == "disagree":
    lengths, dtypes = mx.ones(2 + rank), mx.ones(2, (mx.int32, mx.float32)[rank])
    many = [mx.ones(2)] * 40
    for call, text in (
        (lambda: d.all_sum(lengths), "rank 1 has all_sum of float32 of shape (3,)"),
        (lambda: d.all_gather(dtypes), "rank 0 has all_gather of int32 of shape (2,)"),
        (lambda: (d.all_max, d.all_min)[rank](1), "rank 1 has all_min of int32 of shape ()"),
        (lambda: nn.average_gradients([lengths, *many]), "the ranks disagree"),
        (lambda: nn.average_gradients([*many, lengths], None, 0), "float32 of shape (2,)"),
    ):
        assert_refused(lambda call=call: mx.eval(call()), text)
    assert d.all_sum(1).item() == 2
    mx.eval(d.recv_like(dtypes, 1) if rank == 0 else d.send(dtypes, 0))
elif way == "send too little":
    mx.eval(d.recv((3,), mx.int32, 1) if rank == 0 else d.send(1, 0))
elif way == "sum other dtypes":
    mx.eval(d.all_sum(mx.ones(2, (mx.int32, mx.float32)[rank])))
elif way == "average other shapes":
    mx.eval(nn.average_gradients([mx.ones(2), mx.ones(((2, 3), (3, 2))[rank])], None, 0))
elif rank == 0:
    mx.eval(d.recv_like(1, 1) if way == "leave a message unsent" else d.all_sum(mx.ones(9999)))
elif way.startswith("raise"):
    raise KeyError("the cause")
elif way == "die":
    os.kill(os.getpid(), signal.SIGKILL)
