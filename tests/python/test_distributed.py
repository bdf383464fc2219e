"""A program that was written for several processes runs as one."""

import pytest

import ferrule.core as mx
from ferrule import nn
from ferrule.nn.layers.distributed import shard_inplace, shard_linear, sum_gradients


def test_a_group_of_one_keeps_everything():
    group, x = mx.distributed.init().split(0), mx.arange(3)
    assert (group.rank(), group.size(), mx.distributed.is_available()) == (0, 1, False)
    for name in ("all_sum", "all_max", "all_min", "all_gather", "sum_scatter"):
        assert getattr(mx.distributed, name)(x, group=group).tolist() == [0, 1, 2]
    layer = shard_linear(nn.Linear(3, 4), "all-to-sharded", group=group)
    shard_inplace(layer, "sharded-to-all", group=group)
    assert layer(sum_gradients(group)(x)).shape == (4,)
    assert nn.average_gradients({"x": x})["x"].tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="one member"):
        mx.distributed.send(x, 1)


def test_several_processes_are_refused(monkeypatch):
    with pytest.raises(RuntimeError, match="cannot join"):
        mx.distributed.init(strict=True)
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="OMPI_COMM_WORLD_SIZE"):
        mx.distributed.init()
