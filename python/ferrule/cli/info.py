"""Show the devices, their limits, the libraries found, and why a back end is off."""

import argparse
import os
import platform
from collections.abc import Iterator

import ferrule
import ferrule.core as mx
from ferrule import memory
from ferrule.core import _runtime
from ferrule.memory import format_size

_Rows = list[tuple[str, str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def _device_rows(device: mx.Device) -> _Rows:
    facts = _runtime.device_facts(device)
    units = "threads" if device.type == mx.cpu else "multiprocessors"
    if device.type == mx.gpu and mx.metal.is_available():
        units = "cores, by its class"
    return [
        ("name", f"{facts.name} ({facts.architecture}, {facts.compute_units} {units})"),
        ("memory", format_size(facts.memory_size)),
        ("free", format_size(_runtime.free_memory(device))),
        ("limit", format_size(memory.stats(device).memory_limit)),
        ("wiring", "works" if memory.can_wire(device) else "not permitted"),
    ]


def _cuda_rows() -> _Rows:
    reason = mx.cuda.unavailable_reason()
    rows = [("status", f"off: {reason}" if reason else "on")]
    return rows + _runtime.cuda_libraries()


def _metal_rows() -> _Rows:
    if reason := mx.metal.unavailable_reason():
        return [("status", f"off: {reason}")]
    nax = mx.metal.nax()
    return [("status", "on"), ("accelerators", nax if nax == "on" else f"off: {nax}")]


def _package_rows() -> _Rows:
    from importlib import metadata

    rows = []
    for name in ("huggingface_hub", "tokenizers", "jinja2"):
        try:
            rows.append((name, metadata.version(name)))
        except metadata.PackageNotFoundError:
            rows.append((name, "not installed; run: pip install 'ferrule[llm]'"))
    return rows


def _section(title: str, rows: _Rows) -> Iterator[str]:
    if rows:
        yield f"\n{title}"
    for label, text in rows:
        yield f"  {label:<16} {text}"


def report() -> Iterator[str]:
    macos = platform.mac_ver()[0]
    yield (
        f"ferrule {ferrule.__version__}, Python {platform.python_version()}, "
        f"{f'macOS {macos}' if macos else platform.system()} {platform.machine()}"
    )
    variables = [item for item in sorted(os.environ.items()) if item[0].startswith("FERRULE_")]
    yield from _section("Environment", variables)
    if not mx.metal.is_available():
        yield from _section("CUDA", _cuda_rows())
    yield from _section("Metal", _metal_rows())
    engines = [(name, mx.distributed._describe_backend(name.lower())) for name in ("MPI", "NCCL")]
    yield from _section("For several processes", engines)
    yield from _section("For `ferrule generate`", _package_rows())
    # Last, so that the rest is shown even where FERRULE_DEVICE names a device that is off.
    default = mx.default_device()
    for device in _runtime.devices():
        title = f"Device {_runtime.device_name(device)}"
        yield from _section(
            f"{title} (default)" if device == default else title, _device_rows(device)
        )


def main(options: argparse.Namespace) -> int:
    for line in report():
        print(line, flush=True)
    return 0
