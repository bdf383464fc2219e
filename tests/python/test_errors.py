"""Bad arguments are refused at the call, with MLX's exception type and a message that says why."""

import pytest

import ferrule
import ferrule.core as mx

LOOP = []
LOOP.append(LOOP)

# Each is evaluated with `m`, a float32 matrix of shape (2, 3), and `i`, an int32 vector of 3.
REFUSALS = {
    ValueError: [
        ("m + mx.ones(2)", r"add: shapes \(2, 3\) and \(2,\)"),
        ("mx.where(m, i, m.T)", "where: shapes"),
        ("m + [1]", "list"),
        ("mx.arange(2) * 10**30", "64 bits"),
        ("-(m > 0)", "logical_not"),
        ("~m", "bitwise_invert: float32"),
        ("m << 1", "left_shift: float32"),
        ("mx.erf(m * 1j)", "erf: complex64"),
        ("i.__itruediv__(2)", "In place division"),
        ("mx.clip(m, None, None)", "clip"),
        ("m @ m", r"matmul: .* \(2, 3\) .* 3 columns meet 2 rows. .*swapaxes"),
        ("i @ i", "inexact"),
        ("m @ mx.array(1.0)", "multiply"),
        ("mx.ones((2, 1, 3)) @ mx.ones((3, 3, 1))", "leading axes"),
        ("mx.addmm(m, m, m.T)", "addmm: c has shape"),
        ("mx.tensordot(m, m.T)", "tensordot"),
        ("mx.tensordot(m, m, 3)", "tensordot"),
        ("m.sum((0, -2))", "twice"),
        ("m[:0].max()", "size 0"),
        ("m[:0].argmin(0)", "size 0"),
        ("m.reshape(4)", r"\(2, 3\), which has 6 elements, into \(4,\)"),
        ("m.reshape(-1, -1)", "only one"),
        ("m[:0].reshape(-1, 0)", "any size"),
        ("m.flatten(1, 0)", "flatten"),
        ("m.squeeze(0)", "size 1"),
        ("m.transpose(0)", "each axis once"),
        ("mx.broadcast_to(m, (3,))", "broadcast_to"),
        ("mx.concatenate([])", "at least one"),
        ("mx.concatenate([m, i])", r"\(2, 3\) and \(3,\)"),
        ("mx.stack([m, m.T])", "same shape"),
        ("mx.split(i, 2)", "equal parts"),
        ("mx.split(i, 0)", "equal parts"),
        ("mx.repeat(i, -1)", "negative"),
        ("mx.pad(i, -1)", "negative"),
        ("mx.pad(i, 1, 'wrap')", "wrap"),
        ("mx.pad(i[:0], 1, 'edge')", "empty"),
        ("mx.zeros(-1)", "negative"),
        ("mx.zeros((1,) * 33)", "32"),
        ("mx.full(2, 300, mx.uint8)", "overflow"),
        ("mx.full(2, i)", "broadcast"),
        ("mx.arange(0, 1, 0)", "step"),
        ("mx.arange(mx.inf)", "finite"),
        ("mx.tril(i)", "2 dimensions"),
        ("m[0, 0, 0]", "too many indices"),
        ("m[..., ...]", "single ellipsis"),
        ("m[::0]", "step"),
        ("m[m]", "integers, not float32"),
        ("m[1.0]", "float"),
        ("m[i :]", "slice indices"),
        ("m[i > 0]", "mask"),
        ("m[i, i[:2]]", "cannot be broadcast"),
        ("m[:0][i]", "empty"),
        ("m.__setitem__(0, m)", r"\(2, 3\) cannot be broadcast"),
        ("mx.take_along_axis(m, i, 0)", "as many dimensions"),
        ("mx.slice(m, i, (0,), (1, 1))", "starts"),
        ("mx.slice(m, i[:1], (0,), (3, 1))", "does not fit"),
        ("m.item()", r"\(2, 3\)"),
        ("bool(m)", "length-1"),
        ("mx.array([[1], [2, 3]])", "non-uniform"),
        ("mx.array([1, [2]])", "non-uniform"),
        ("mx.array([[1], 2])", "non-uniform"),
        ("mx.array([i, m])", "non-uniform"),
        ("mx.array(['a'])", "str"),
        ("mx.array(LOOP)", "nested"),
        ("mx.eval(LOOP)", "contain themselves"),
        ("mx.asarray([1], copy=False)", "copy"),
        ("mx.finfo(mx.int8)", "inexact"),
        ("m.at.add(1)", "index must come first"),
        ("m.at[i].add(m)", "cannot be broadcast"),
        ("m.view(mx.int64)", r"view: float32 of shape \(2, 3\)"),
        ("mx.as_strided(m, (2, 2), (5, 1))", "from element 0 to 6"),
        ("mx.as_strided(m, (2,), (1, 1))", "a stride for each axis"),
        ("mx.lgamma(m * 1j)", "lgamma: complex64"),
        ("mx.nonzero(m[0, 0])", "no axes"),
        ("mx.unique(i, -1)", "negative"),
        ("mx.unique(i[:0], 2)", "fill value"),
        ("mx.bincount(i - 1)", "one is -1"),
        ("mx.bincount(m[0])", "integers"),
        ("mx.bincount(i, m)", "weights"),
        ("mx.conv2d(m[None], m[None])", "conv2d: .* 2 spatial axes"),
        ("mx.conv1d(m[None], m.T[None])", r"\(1, 2, 3\) and the weights \(1, 3, 2\)"),
        ("mx.conv1d(m[None], m[None], dilation=2)", "span 3 elements"),
        ("mx.conv1d(m[None], m[None], stride=0)", "stride"),
        ("mx.conv1d(m[None], m[None], groups=0)", "0 groups"),
        ("mx.conv_general(m[None], m[None], padding=(1, 1))", "1 spatial axes"),
        ("mx.conv_transpose1d(i[None, None], m[None])", "floating"),
        ("mx.convolve(m, m)", "vectors"),
        ("mx.convolve(m[0], m[0], 'half')", "half"),
        ("mx.fft.fft(m, 0)", "positive"),
        ("mx.fft.irfft(m[:, :1])", "positive"),
        ("mx.fft.fftn(m, (2, 2))", "as many axes"),
        ("mx.fft.fftn(m, axes=(0, -2))", "twice"),
        ("mx.fft.fft(m, norm='none')", "none"),
        ("mx.fft.fftfreq(0)", "samples"),
        ("mx.linalg.inv(m)", r"inv: .* square .* \(2, 3\)"),
        ("mx.linalg.qr(i[None])", "int32"),
        ("mx.linalg.svd(m[0])", "matrices"),
        ("mx.linalg.solve(m @ m.T, m.T)", "as many rows"),
        ("mx.linalg.eigh(m @ m.T, 'X')", "UPLO"),
        ("mx.linalg.norm(m, 3)", "order 3"),
        ("mx.linalg.norm(i, 'fro')", "1 axes"),
        ("mx.linalg.cross(i[:1], i)", "2 or 3"),
        ("mx.random.multivariate_normal(i, mx.eye(2))", "must match"),
        ("mx.hadamard_transform(m)", "power of two"),
        ("mx.block_masked_mm(m, m.T, 8)", "32 or 64"),
        ("mx.block_masked_mm(m, m.T, 32, m)", "mask has shape"),
        ("mx.gather_mm(m, m.T, m)", "integers"),
        ("mx.segmented_mm(m, m.T, i)", "pairs"),
        ("mx.to_fp8(i)", "int32"),
        ("mx.dequantize(m, m, m)", "uint32"),
        ("mx.dequantize(m.view(mx.uint32), m, m)", "do not match"),
        ("mx.dequantize(m, m, mode='int4')", "int4"),
        ("mx.isdtype(mx.int8, 'int')", "kind"),
        ("m.__array_namespace__('2021.12')", "api_version"),
        ("mx.load('a.txt')", "unknown file format"),
        ("mx.load('a.npy', return_metadata=True)", "no metadata"),
        ("mx.savez('a', m, arr_0=m)", "arr_0"),
        ("mx.save_gguf('a', {}, {'m': m})", "one axis"),
        ("mx.save_gguf('a', {}, {'m': 3})", "not int"),
        ("mx.fast.rms_norm(m, m, 1e-5)", r"weight must have shape \(3,\)"),
        ("mx.fast.layer_norm(i, None, None, 1e-5)", "int32"),
        ("rope(m, 2)", "batch"),
        ("rope(m[None], 2, base=0.0)", "base must be positive"),
        ("rope(m[None], 3)", "even"),
        ("rope(m[None], 4)", "at most"),
        ("rope(m[None], 2, freqs=m[0, :1])", "exactly one"),
        ("rope(m[None], 2, offset=i)", "offset"),
        ("attend(m, m, m)", "heads"),
        ("attend(mx.ones((1, 3, 1, 4)), *[mx.ones((1, 2, 1, 4))] * 2)", "multiple"),
        ("attend(*[m[None, None]] * 3, mask='upper')", "causal"),
        ("attend(*[m[None, None]] * 3, mask=m)", "cannot be broadcast"),
        ("attend(*[m[None, None].astype(mx.float16)] * 3, mask=m[0, 0])", "promote"),
        ("attend(*[m[None, None]] * 3, sinks=m[0])", "sinks"),
    ],
    IndexError: [
        ("m.sum(2)", "sum: axis 2 .* from -2 to 1"),
        ("m.mean(2**40)", "mean"),
        ("m.argmax(-3)", "argmax"),
        ("mx.softmax(m, 2)", "softmax"),
        ("mx.expand_dims(m, 3)", "expand_dims"),
        ("mx.concatenate([m, m], 2)", "concatenate"),
        ("mx.take(m, 6)", "index 6"),
        ("mx.fft.fft2(i)", "fft: axis -2"),
        ("mx.linalg.norm(m, axis=2)", "norm"),
    ],
    OverflowError: [
        ("mx.zeros((2**30,) * 3)", "size"),
        ("mx.repeat(i, 2**62)", "size"),
    ],
    TypeError: [
        ("len(m[0, 0])", "0-dimensional"),
        ("iter(m[0, 0])", "0-dimensional"),
        ("m + None", "unsupported operand"),
        ("mx.arange()", "stop"),
        ("mx.tensordot(m, m, '')", "integer"),
        ("m @ 2", "arrays"),
        ("mx.zeros((2, 3.0))", "float"),
        ("mx.exp(m, stream='cpu')", "stream or a device"),
        ("exec('del m[0]')", "deleted"),
        ("format(m, '.2f')", "format"),
        ("[1, 2][i]", "no axes"),
    ],
}


def rope(a, dims, offset=0, base=10.0, **options):
    return mx.fast.rope(a, dims, traditional=False, base=base, scale=1.0, offset=offset, **options)


def attend(q, k, v, **options):
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=1.0, **options)


@pytest.mark.parametrize(
    ("error", "call", "message"),
    [pytest.param(error, *row, id=row[0]) for error, rows in REFUSALS.items() for row in rows],
)
def test_refusal(error, call, message):
    with pytest.raises(error, match=message):
        eval(call, {**globals(), "m": mx.ones((2, 3)), "i": mx.arange(3)})


def test_a_refused_update_leaves_the_array():
    a = mx.arange(3)
    with pytest.raises(ValueError, match="broadcast"):
        a += mx.ones(2)
    with pytest.raises(ValueError, match="overflow"):
        a[0] = 2**40
    assert a.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "read", [mx.eval, repr, memoryview, mx.array.tolist, mx.array.__getstate__]
)
def test_every_way_of_reading_reports_a_lack_of_memory_and_can_be_retried(device, read):
    a = mx.arange(2**21) + 1
    previous = mx.set_memory_limit(mx.get_active_memory() + 2**22)
    try:
        with pytest.raises(ferrule.OutOfMemory) as caught:
            read(a)
    finally:
        mx.set_memory_limit(previous)
    assert isinstance(caught.value, MemoryError)
    assert a[-1].item() == 2**21
