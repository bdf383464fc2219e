"""What the Python array API standard lets a program ask of a library."""

import ferrule.core as mx
from ferrule.core import _runtime

_DTYPES = "int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64 complex64"


class ArrayNamespaceInfo:
    """What `core.__array_namespace_info__()` gives. Every device has every dtype."""

    def capabilities(self) -> dict[str, bool | int]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 32}

    def default_device(self) -> mx.Device:
        return mx.default_device()

    def devices(self) -> tuple[mx.Device, ...]:
        return tuple(_runtime.devices())

    def default_dtypes(self, *, device: mx.Device | None = None) -> dict[str, mx.Dtype]:
        return {
            "real floating": mx.float32,
            "complex floating": mx.complex64,
            "integral": mx.int32,
            "indexing": mx.int32,
        }

    def dtypes(
        self, *, device: mx.Device | None = None, kind: str | tuple[str, ...] | None = None
    ) -> dict[str, mx.Dtype]:
        every = {"bool": mx.bool_} | {name: getattr(mx, name) for name in _DTYPES.split()}
        return {name: d for name, d in every.items() if kind is None or mx.isdtype(d, kind)}
