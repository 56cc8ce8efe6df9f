"""An exported test fails on the faulty code and passes on the mended code."""

import ast
import collections
import dataclasses
import subprocess
import sys
import types

import handmade
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfuzz
from jfuzz import objectives
from jfuzz._core.types import Site

MODEL = """
import collections, dataclasses
import jax, jax.numpy as jnp

MENDED = False
Pair = collections.namedtuple("Pair", "left right")

@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Batch:
    pixels: jax.Array
    split: str = dataclasses.field(metadata={"static": True})

def log(x): return jnp.log(x + MENDED)
def norm(x): return jnp.sqrt(jnp.sum(x["v"] ** 2) + MENDED) * x["n"], x["n"]
def first(y): return y[0]
def square(x): return jnp.square(x if MENDED else x.astype(jnp.float16))
def exact_square(x): return x * x
def positive(x, y): return y
def logits(x): return (jnp.array([1.0, 0.0]) + x * (not MENDED),)
def weights(): return {"w": jnp.zeros(2), "steps": jnp.array(3), "act": jnp.sqrt}
def layer(p, rows): return p["act"](p["w"] + MENDED) + rows[:, :2]
"""


@pytest.fixture
def model(monkeypatch):
    module = types.ModuleType("exported_model")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(MODEL, vars(module))
    return module


def run_exported(text):
    names = {}
    exec(text, names)
    (test,) = [thing for name, thing in names.items() if name.startswith("test_")]
    test()


def cases(m):
    zero, move = jnp.zeros(2), jnp.array([0.0, 2.0])
    grad, of = objectives.non_finite_grad, handmade.finding_of
    return {
        "value": of(m.log, objectives.non_finite(), zero),
        "gradient": of(m.norm, grad(of=m.first), {"v": zero, "n": jnp.array(2)}),
        "params": of(m.layer, grad(wrt="params"), zero, params=m.weights(), batched=True),
        "property": of(m.log, objectives.violates(m.positive), jnp.array([1.0, 2.0])),
        "reference": of(m.square, objectives.differs_from(m.exact_square), jnp.array([300.0])),
        "label": of(m.logits, objectives.label_changes(scores=m.first), move, zero),
        "output": of(m.logits, objectives.output_changes(atol=1.0), move, zero),
    }


@pytest.mark.parametrize("case", "value gradient params property reference label output".split())
def test_it_fails_until_the_fault_is_mended(model, case):
    where = {"params": "exported_model:weights()"} if case == "params" else {}
    text = cases(model)[case].as_test(**where)
    with pytest.raises(AssertionError):
        run_exported(text)
    exec(MODEL.replace("MENDED = False", "MENDED = True"), vars(model))
    run_exported(text)


def test_it_runs_under_pytest_without_jfuzz(model, tmp_path):
    (tmp_path / "exported_model.py").write_text(MODEL)
    (tmp_path / "jfuzz.py").write_text("raise ImportError")
    (tmp_path / "test_found.py").write_text(cases(model)["value"].as_test())
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True)
    assert b"FAILED test_found.py::test_log_non_finite - Assert" in done.stdout


def rebuilt_input(model, x, **where):
    text = handmade.finding_of(model.log, objectives.non_finite(), x).as_test(**where)
    module = ast.parse(text)
    test = module.body[-1]
    block = test.body[0] if isinstance(test.body[0], ast.With) else test
    block.body[1:] = ast.parse("found.append(x)").body
    names = {"found": []}
    exec(ast.unparse(module) + f"\n{test.name}()", names)
    return names["found"][0]


def test_the_input_is_rebuilt_bit_for_bit(model):
    random = np.random.default_rng(0)
    x = {
        '"""\n<b>{x}': [random.normal(size=(5, 7)).astype(np.float32), np.float32(-0.0), None],
        "large": (random.normal(size=(30, 30)).astype(np.float16),),
        "odd": model.Pair(np.array([np.inf, 1e-42], np.float32), np.array([0.3], jnp.bfloat16)),
        "whole": {1: np.array([2**32 - 1], np.uint32), 2: np.array(True), 3: np.zeros((0, 2))},
        "wide": model.Batch(np.array([1 + 2.0**-40, 1e20]), "it's"),
    }
    rebuilt = rebuilt_input(model, x)
    assert jax.tree.structure(rebuilt) == jax.tree.structure(x)
    for a, b in zip(jax.tree.leaves(rebuilt), jax.tree.leaves(x)):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    assert rebuilt_input(model, jax.random.key(5)) == jax.random.key(5)


def test_other_nodes_need_an_example(model):
    x = collections.OrderedDict(b=jnp.ones(1), a=jnp.zeros(1))
    with pytest.raises(jfuzz.InputError, match='like="module:name"'):
        rebuilt_input(model, x)
    model.example = collections.OrderedDict(b=0, a=0)
    assert rebuilt_input(model, x, like="exported_model:example") == x


def test_text_in_a_finding_never_becomes_code(model):
    text = '"""\rraise SystemExit\nraise SystemExit'
    finding = handmade.finding_of(model.log, objectives.non_finite(), jnp.ones(1) * 2)
    finding = dataclasses.replace(finding, objective=text, site=Site(text, text, 1, source=text))
    assert not any(isinstance(n, ast.Raise) for n in ast.walk(ast.parse(finding.as_test())))
    with pytest.raises(jfuzz.InputError, match="must be named as"):
        finding.as_test(fn="model:loss; raise SystemExit")


def test_it_asks_for_what_it_cannot_import(model):
    finding = handmade.finding_of(lambda p, x: x, objectives.non_finite(), jnp.ones(1), params=[])
    with pytest.raises(jfuzz.InputError, match='fn="module:name", params="module:name"'):
        finding.as_test()
    with pytest.raises(jfuzz.InputError, match="uses no prop"):
        finding.as_test(prop=model.positive)
