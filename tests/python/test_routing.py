"""The recurrences of mlx-lm and mlx-vlm go to `fast` while ferrule stands in for MLX."""

import importlib.util
import json
from pathlib import Path

import pytest

from command_line import ferrule

pytestmark = pytest.mark.heavy

FAMILIES = (
    "qwen3_5 kimi_linear mamba2 mamba jamba rwkv7 bailing_moe_linear bailing_hybrid recurrent_gemma"
)
# Each family runs as it is routed, and then with the library's own functions put back.
COMPARISON = """
import json, sys
sys.path.insert(0, sys.argv[1])
import mlx.core as mx, mlx.nn as nn, mlx.utils
import mlx_lm_models as small
from ferrule import _routing
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers

TOKENS = mx.array(small.TOKENS)

def stirred(model):
    noise = lambda x: x + 0.05 * mx.random.normal(x.shape) if x.dtype == mx.float32 else x
    return model.update(mlx.utils.tree_map(noise, model.parameters()))

def results(name):
    mx.random.seed(0)
    model = stirred(small.build(name))
    found = [mx.array(small.logits_of(model))]
    if name == "mamba2":
        cache = make_prompt_cache(model)
        for layer in cache:
            layer.prepare(lengths=[11, 4])
        found += [model(TOKENS, cache=cache)[:, :4], cache[0][1]]
    if name == "qwen3_5":
        model.freeze()
        linear_to_lora_layers(model, 4, {"rank": 2, "scale": 2.0, "dropout": 0.0})
        loss = lambda: nn.losses.cross_entropy(model(TOKENS), TOKENS).mean()
        gradients = nn.value_and_grad(model.train(), loss)()[1]
        found.append(mx.concatenate([g.flatten() for _, g in mlx.utils.tree_flatten(gradients)]))
    return found

routed = {name: results(name) for name in sys.argv[2:]}
missed = []
for name, routes in _routing._ROUTES.items():
    if module := sys.modules.get("mlx_lm.models." + name):
        owner, _, function = routes[0][0].rpartition(".")
        owner = getattr(module, owner, module)
        setattr(owner, function, getattr(owner, function).__wrapped__)
    else:
        missed.append(name)
gap = lambda a, b: (mx.abs(a - b).max() / mx.abs(b).max()).item()
print(json.dumps([missed, {n: list(map(gap, found, results(n))) for n, found in routed.items()}]))
"""


@pytest.mark.skipif(importlib.util.find_spec("mlx_lm") is None, reason="mlx-lm is not installed")
def test_routes_agree_with_the_librarys_loops(tmp_path):
    (tmp_path / "compare.py").write_text(COMPARISON)
    scripts = Path(__file__).parents[2] / "scripts"
    result = ferrule("run", tmp_path / "compare.py", scripts, *FAMILIES.split())
    assert result.returncode == 0, result.stderr
    missed, gaps = json.loads(result.stdout)
    assert missed == ["qwen3_5.gated_delta"]  # Only mlx-vlm has it.
    assert all(gap < 1e-4 for found in gaps.values() for gap in found), gaps


LIBRARY = {
    "gated_delta.py": """
def gated_delta_ops(q, k, v, g, beta, state=None, mask=None, state_steps=None): return ["own"]
""",
    "qwen3_5/gated_delta.py": """
def gated_delta_ops(q, k, v, g, beta, state=None, mask=None, scale=1): return ["own"]
def gated_delta_chunked(q, k, v, g, beta, state, mask=None, C=64): return ["own"]
""",
    "jamba/language.py": """
class JambaMambaMixer:
    def ssm_step(self, x, A, state=None): return self.another_norm(x)
    def another_norm(self, x): return ["own"]
""",
}
CALLS = """
import mlx.core as mx
from mlx_vlm.models import gated_delta, qwen3_5
from mlx_vlm.models.jamba.language import JambaMambaMixer
import mlx_vlm.models.qwen3_5.gated_delta
x, gate = mx.full((1, 1, 1, 1), 2.0), mx.ones((1, 1, 1))
for found in (
    gated_delta.gated_delta_ops(x, x, x, beta=gate, g=gate),
    qwen3_5.gated_delta.gated_delta_chunked(x, x, x, gate, gate, None),
    gated_delta.gated_delta_ops(x, x, x, gate, gate, state_steps=1),
    qwen3_5.gated_delta.gated_delta_ops(x, x, x, gate, gate),
    JambaMambaMixer().ssm_step(x, x),
):
    print(found[0] if isinstance(found, list) else found[0].item())
"""


@pytest.mark.parametrize(("switch", "routed"), [("1", "8.0"), ("0", "own")])
def test_only_what_is_known_is_routed(tmp_path, monkeypatch, switch, routed):
    for name, source in {"../__init__.py": "", **LIBRARY}.items():
        path = tmp_path / "mlx_vlm/models" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    (tmp_path / "calls.py").write_text(CALLS)
    monkeypatch.setenv("FERRULE_ROUTING", switch)
    result = ferrule("run", tmp_path / "calls.py")
    assert result.stdout.split() == [routed, routed, "own", "own", "own"], result.stderr
