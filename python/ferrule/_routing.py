"""Routes the recurrences of mlx-lm and mlx-vlm to `fast`, while ferrule stands in for MLX.

Off Metal those libraries loop over the tokens in Python, and building that graph takes far longer
than the work does. So as one of their modules is imported, each function that `_ROUTES` names is
replaced, if its parameters are the ones known here. `FERRULE_ROUTING=0` turns this off.

A route takes the library's own function, and then all its arguments in their order.
"""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

import ferrule.core as mx

Function = Callable[..., Any]
Results = tuple[mx.array, mx.array]


def _delta_rule(original: Function, *arguments: Any) -> Any:
    q, k, v, decay, rate, state, mask, *state_steps = arguments
    if state_steps and state_steps[0] is not None:  # Only the loop has the states along the way.
        return original(*arguments)
    outputs, state = mx.fast.gated_delta_update(q, k, v, decay, rate, state, mask)
    return outputs.astype(q.dtype), state


def _chunked_delta_rule(original: Function, *arguments: Any) -> Any:
    return _delta_rule(original, *arguments[:-1])


def _mamba2(original: Function, *arguments: Any) -> Results:
    x, a_log, b, c, skip, step, step_bias, state, step_limits, mask, lengths, _ = arguments
    if lengths is not None:
        is_within = mx.arange(x.shape[1]) < lengths[:, None]
        mask = is_within if mask is None else mx.logical_and(mask, is_within)
    step = original.__globals__["compute_dt"](step, step_bias, step_limits)
    if mask is not None:
        mask = mx.broadcast_to(mask, x.shape[:2])
    outputs, state = mx.fast.state_space_scan(x, step, -mx.exp(a_log), b, c, state, mask)
    return outputs.astype(x.dtype) + x * skip.reshape(-1, 1), state


def _mamba1(layer: Any, x: mx.array, a: mx.array, state: Any, norms: Sequence[Function]) -> Results:
    """Each channel is a head of one feature. `norms` has one for the step, for B and for C."""
    rank = layer.time_step_rank
    parts = mx.split(layer.x_proj(x), [rank, rank + layer.ssm_state_size], -1)
    step, b, c = (norm(part) for norm, part in zip(norms, parts, strict=True))
    step = mx.logaddexp(layer.dt_proj(step), 0)
    first = None if state is None else state[:, :, None]
    outputs, last = mx.fast.state_space_scan(
        x[..., None], step, a, b[:, :, None], c[:, :, None], first
    )
    return outputs.squeeze(3) + x * layer.D, last.squeeze(2)


def _jamba(_: Function, layer: Any, x: mx.array, a: mx.array, state: Any) -> Results:
    return _mamba1(layer, x, a, state, (layer.dt_layernorm, layer.b_layernorm, layer.c_layernorm))


def _mamba_block(original: Function, layer: Any, inputs: mx.array, window: Any, state: Any) -> Any:
    def norm(part: mx.array) -> mx.array:
        if not layer.use_bcdt_rms:
            return part
        return mx.fast.rms_norm(part, None, layer.args.mixer_rms_eps)

    x, gate = mx.split(layer.in_proj(inputs), 2, -1)
    kept = layer.conv_kernel_size - 1
    if window is None:
        window = mx.zeros((x.shape[0], kept, x.shape[2]), x.dtype)
    window = mx.concatenate([window, x], 1)
    x = original.__globals__["nn"].silu(layer.conv1d(window))
    outputs, state = _mamba1(layer, x, -mx.exp(layer.A_log), state, [norm] * 3)
    gated = original.__globals__["swiglu"](gate, outputs)
    return layer.out_proj(gated), (mx.contiguous(window[:, -kept:]), state)


def _rwkv7(_: Function, _layer: Any, *arguments: Any) -> Results:
    q, decay, k, v, a, b, state = arguments
    outputs, state = mx.fast.gated_linear_attention(q, k, v, decay, state, low_rank=(a, b))
    return outputs.astype(q.dtype), state


def _lightning(_: Function, *arguments: Any) -> Results:
    """The heads come before the positions, and the state is transposed."""
    q, k, v, log_decay, scale, state = arguments[:6]
    mask = arguments[6] if len(arguments) > 6 else None
    q, k, v = (a.swapaxes(1, 2) for a in (q * scale, k, v))
    decay = mx.broadcast_to(mx.exp(log_decay.astype(mx.float32)), v.shape[:3])
    first = None if state is None else state.swapaxes(2, 3)
    outputs, last = mx.fast.gated_linear_attention(q, k, v, decay, first, mask)
    return outputs.swapaxes(1, 2), last.swapaxes(2, 3)


def _diagonal(original: Function, x: mx.array, decay: mx.array, state: Any) -> Any:
    """Each channel is a head whose state is one number. A single step fuses as it is written."""
    if x.shape[1] == 1:
        return original(x, decay, state)
    ones = mx.ones((*x.shape[:2], 1, 1), x.dtype)
    first = None if state is None else state[..., None, None]
    outputs, last = mx.fast.gated_linear_attention(
        ones, ones, x[..., None], mx.broadcast_to(decay, x.shape), first
    )
    return outputs.squeeze(3), last.squeeze((2, 3)).astype(x.dtype)


_DELTA = "q k v g beta state mask"
_SSM = "x A_log B C D dt dt_bias state time_step_limit mask lengths step"
# For each module under `models`, in either library: a function, its parameters and its route.
_ROUTES: dict[str, list[tuple[str, str, Function]]] = {
    "gated_delta": [
        ("gated_delta_ops", _DELTA, _delta_rule),
        ("gated_delta_ops", _DELTA + " state_steps", _delta_rule),
    ],
    "qwen3_5.gated_delta": [
        ("gated_delta_ops", _DELTA, _delta_rule),
        ("gated_delta_chunked", _DELTA + " C", _chunked_delta_rule),
    ],
    "ssm": [("ssm_attn", _SSM, _mamba2)],
    "mamba": [
        ("MambaBlock._process_sequence", "self x conv_cache state_cache", _mamba_block),
        ("MambaBlock._process_sequence", "self x convolution_cache state_cache", _mamba_block),
    ],
    "jamba": [("JambaMambaMixer.ssm_step", "self x A state", _jamba)],
    "rwkv7": [("Rwkv7TimeMixing._wkv7", "self r w k v a b state", _rwkv7)],
    "bailing_moe_linear": [("recurrent_gla", "q k v g scale h", _lightning)],
    "bailing_hybrid": [("recurrent_gla", "q k v g scale h mask chunk", _lightning)],
    "recurrent_gemma": [("rnn_scan", "x a h0", _diagonal)],
}

# A layer's signature says little of what it does. So those of Mamba-1 may use no other names.
_MAMBA_NAMES = """
    A_log D args b_layernorm c_layernorm conv1d conv_kernel_size dt_layernorm dt_proj in_proj
    mixer_rms_eps out_proj ssm_state_size ssm_step time_step_rank use_bcdt_rms x_proj
    append concatenate exp expand_dims fast fma mx nn pad range rms_norm shape silu softplus split
    squeeze stack swiglu
"""


def _is_known_layer(layer: Any) -> bool:
    methods = [getattr(layer, name, None) for name in ("ssm_step", "_process_sequence")]
    used = {name for method in methods if method for name in method.__code__.co_names}
    return used <= set(_MAMBA_NAMES.split())


def _replace(module: ModuleType, name: str, parameters: str, route: Function) -> None:
    import inspect  # Only now, as it is slow to import.

    class_name, _, name = name.rpartition(".")
    owner = getattr(module, class_name, None) if class_name else module
    original = getattr(owner, name, None)
    if not inspect.isfunction(original) or original.__module__ != module.__name__:
        return
    signature = inspect.signature(original)
    names = parameters.split()
    if list(signature.parameters) != names or not _is_known_layer(owner):
        return
    defaults = {n: p.default for n, p in signature.parameters.items() if p.default is not p.empty}

    @functools.wraps(original)
    def routed(*arguments: Any, **named: Any) -> Any:
        given = defaults | dict(zip(names, arguments, strict=False)) | named
        # `bind` is too slow for every step of a decoder, but has the right errors.
        if given.keys() != signature.parameters.keys() or len(arguments) > len(names):
            signature.bind(*arguments, **named)
        return route(original, *[given[name] for name in names])

    setattr(owner, name, routed)


class Router:
    """A finder that leaves the finding to the others, and routes a module once it has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        library, _, model = name.partition(".models.")
        routes = _ROUTES.get(model.removesuffix(".language"))
        is_on = os.environ.get("FERRULE_ROUTING") != "0"
        if library not in ("mlx_lm", "mlx_vlm") or routes is None or not is_on:
            return None
        others = [finder for finder in sys.meta_path if finder is not self]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        # Only such a loader is this module's alone.
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return spec
        run = spec.loader.exec_module

        def run_and_route(module: ModuleType) -> None:
            run(module)
            for route in routes:
                _replace(module, *route)

        spec.loader.exec_module = run_and_route  # type: ignore[method-assign]
        return spec
