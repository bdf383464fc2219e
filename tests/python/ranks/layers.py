"""Sharded layers and averaged gradients, against NumPy and against one process's results."""

import copy

import numpy as np
from checking import assert_close, assert_refused, assert_trees_close, drawn, of_all

import ferrule.core as mx
from ferrule import nn, optimizers
from ferrule.nn.layers.distributed import shard_inplace, shard_linear, sum_gradients
from ferrule.nn.utils import clip_grad_norm_sharded
from ferrule.utils import tree_flatten, tree_map


def own(x, world, axis=0):
    return np.split(np.array(x), world.size(), axis)[world.rank()]


def check_average_gradients(world):
    shapes = {"a": (3, 4), "b": (), "c": (0, 2), "d": (700,)}
    every = {name: of_all(shape, world) for name, shape in shapes.items()}
    tree = {name: [mx.array(x[world.rank()])] for name, x in every.items()}
    tree["e"] = (mx.array([world.rank()], mx.bfloat16), mx.array([world.rank()]))
    middle = [(world.size() - 1) / 2]
    for size in (-1, 50, 2**25):

        def average(gradients, size=size):
            return nn.average_gradients(gradients, all_reduce_size=size)

        compiled = mx.compile(average)
        for function in (average, compiled, compiled):
            mean = dict(function(tree))
            assert_close(mean["d"][0], every["d"].mean(0))
            half, whole = mean.pop("e")
            assert (half.dtype, half.tolist(), whole.tolist()) == (mx.bfloat16, middle, middle)
            assert_trees_close(mean, {name: [x.mean(0)] for name, x in every.items()})
    assert_close(nn.average_gradients(tree, None, 0, mx.cpu)["a"][0], every["a"].mean(0))
    (large,) = nn.average_gradients([mx.array(60000, mx.float16)])
    assert (large.dtype, large.item()) == (mx.float16, 60000)


def check_a_sharded_perceptron_and_its_gradients(world):
    mx.random.seed(0)
    whole = nn.Sequential(nn.Linear(6, 24), nn.Tanh(), nn.Linear(24, 5))
    up, down = whole.layers[::2]
    sharded = nn.Sequential(
        shard_linear(up, "all-to-sharded"), nn.Tanh(), shard_linear(down, "sharded-to-all")
    )
    x = mx.array(drawn((3, 6), 0))

    def gradients(model):
        def loss(parameters, x):
            return (model.update(parameters)(x) ** 2).sum()

        return mx.grad(loss, (0, 1))(model.parameters(), x)

    hidden = np.tanh(np.array(x) @ np.array(up.weight).T + np.array(up.bias))
    assert_close(sharded(x), hidden @ np.array(down.weight).T + np.array(down.bias))
    (of_whole, expected), (of_parts, got) = gradients(whole), gradients(sharded)
    assert_close(got, expected)
    first, _, second = of_whole["layers"]
    of_whole["layers"][0] = {name: own(g, world) for name, g in first.items()}
    second["weight"] = own(second["weight"], world, 1)
    assert_trees_close(of_parts, of_whole)
    assert repr(sharded.layers[2]) == "ShardedToAllLinear(input_dims=24, output_dims=5, bias=True)"
    assert mx.grad(lambda x: sum_gradients(world)(x).sum())(x)[0, 0].item() == world.size()


def check_new_sharded_layers(world):
    x = mx.array(drawn((2, 384), 0))
    mx.random.seed(1)
    expected = nn.Linear(384, 12)(x)
    mx.random.seed(1)
    assert_close(nn.AllToShardedLinear(384, 12)(x), own(expected, world, 1))
    mx.random.seed(world.rank())
    for layer in (nn.ShardedToAllLinear(384, 5), nn.QuantizedShardedToAllLinear(384, 5, True, 32)):
        y = layer(mx.array(own(x, world, 1)))
        assert_close(mx.distributed.all_max(y), mx.distributed.all_min(y))
    assert nn.QuantizedAllToShardedLinear(384, 12)(x).shape == (2, 12 // world.size())
    if world.size() > 1:
        assert_refused(lambda: nn.AllToShardedLinear(4, 13), "do not divide")
        assert_refused(lambda: nn.QuantizedShardedToAllLinear(64, 4), "Cannot shard")


def check_quantized_layers(world):
    mx.random.seed(2)
    x = mx.array(drawn((2, 1152), 0))
    for mode, bits in (("affine", 3), ("mxfp4", 4)):
        whole = nn.QuantizedLinear.from_linear(nn.Linear(1152, 12), 32, bits, mode)
        weight = mx.dequantize(whole.weight, whole.scales, whole.biases, 32, bits, mode)
        expected = np.array(x) @ np.array(weight.astype(mx.float32)).T + np.array(whole.bias)
        rows = nn.QuantizedAllToShardedLinear.from_quantized_linear(whole)
        assert_close(rows(x), own(expected, world, 1), 1e-4)
        columns = shard_linear(whole, "sharded-to-all", segments=[384])
        parts = [own(segment, world, 1) for segment in mx.split(x, [384], 1)]
        assert_close(columns(mx.array(np.hstack(parts))), expected, 1e-4)
        assert rows.trainable_parameters() == {}
        assert "weight" not in columns.unfreeze().trainable_parameters()
        assert "scales" in columns.trainable_parameters()
        assert f"input_dims=1152, output_dims=12, bias=True, group_size=32, bits={bits}" in repr(
            rows
        )


def check_segments_and_shard_inplace(world):
    layer = nn.Linear(2, 72)
    layer.bias = mx.arange(72.0)
    for segments, starts in ((3, [24, 48]), ([12, 36], [12, 36]), ([1 / 3], [24])):
        expected = np.hstack([own(part, world) for part in np.split(np.arange(72), starts)])
        assert_close(nn.AllToShardedLinear.from_linear(layer, segments=segments).bias, expected)

    weight, bias = drawn((2, 12, 24), 0), drawn((2, 12), 0)
    for sharding, expected in (
        ("all-to-sharded", (own(weight, world, 1), own(bias, world, 1))),
        ("sharded-to-all", (own(weight, world, 2), bias)),
        (lambda path, x: None if path == "weight" else (1, 1), (weight, own(bias, world, 1))),
        (lambda path, x: -1, (own(weight, world, 2), own(bias, world, 1))),
    ):
        layer.weight, layer.bias = mx.array(weight), mx.array(bias)
        shard_inplace(layer, sharding)
        assert_trees_close((layer.weight, layer.bias), expected)
    before = layer.weight
    assert_refused(lambda: shard_inplace(layer, lambda path, x: 2), "Cannot shard")
    assert layer.weight is before


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.block, self.last = nn.Embedding(12, 24), nn.Linear(24, 24), nn.RMSNorm(24)
        self.block.freeze(keys="bias")

    def __call__(self, tokens):
        return self.table.as_linear(self.last(mx.tanh(self.block(self.table(tokens)))))


def check_that_fully_sharded_training_follows_one_process(world):
    mx.random.seed(3)
    whole = Tied()
    sharded = copy.deepcopy(whole)
    sharded.table = nn.FullyShardedModule(sharded.table)
    sharded.block = nn.fully_shard(sharded.block)
    sharded = nn.fully_shard(sharded)
    assert nn.fully_shard(sharded) is sharded
    tokens = np.random.default_rng(0).integers(0, 12, (12, 5))

    def train(model, batch, clip):
        optimizer, norms = optimizers.SGD(0.5, momentum=0.9), []
        for _ in range(3):
            _, gradients = nn.value_and_grad(
                model, lambda: nn.losses.cross_entropy(model(batch[:, 1:]), batch[:, :-1]).mean()
            )()
            gradients, norm = clip(gradients, 0.1)
            optimizer.update(model, gradients)
            norms.append(norm.item())
        return norms

    norms = train(sharded, mx.array(own(tokens, world)), clip_grad_norm_sharded)
    assert_close(norms, train(whole, mx.array(tokens), optimizers.clip_grad_norm))
    assert min(norms) > 0.1
    parts = {path.replace("module.", ""): x for path, x in tree_flatten(sharded.parameters())}
    assert_trees_close(parts, tree_map(lambda x: own(x, world), whole.parameters()))


def check_fully_sharded_dtypes_statistics_and_failures(world):
    layer = nn.FullyShardedModule(nn.Linear(4, 12), compute_dtype=mx.bfloat16)
    x = mx.ones((1, 4), mx.bfloat16)
    loss, gradients = nn.value_and_grad(layer, lambda: layer(x).sum())()
    assert (loss.dtype, gradients["module"]["bias"].dtype) == (mx.bfloat16, mx.float32)
    assert_close(gradients["module"]["bias"], np.ones(12 // world.size()))
    assert_refused(lambda: layer(mx.ones(3)), "matmul")
    assert layer.module.weight.shape == (12 // world.size(), 4)

    norm, batch = nn.FullyShardedModule(nn.BatchNorm(12)), drawn((8, 12), 0)
    norm(mx.array(batch))
    assert_close(norm.module.running_mean, own(0.1 * batch.mean(0), world))
    if world.size() > 1:
        assert_refused(lambda: nn.fully_shard(nn.Linear(2, 13)), "must divide")
