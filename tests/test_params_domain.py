"""Searches in which the params move."""

import json
import sys
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jfuzz
from jfuzz import _cli, objectives
from jfuzz._frontends.target import Target, arrays_of
from jfuzz.domains import arrays, ball, box, derived, fixed, relative, size
from jfuzz.domains._weights import Weights

X = np.float32([[1, 2, 3]])
MODEL = """
import jax.numpy as jnp
MENDED = False
def weights(): return {"var": jnp.array([1.0, 0.5, 2.0]), "order": jnp.arange(3), "act": jnp.abs}
def plain(): return {"var": weights()["var"]}
def norm(p, x): return p.get("act", abs)(x) / jnp.sqrt(p["var"] + MENDED)
"""


@pytest.fixture
def model(monkeypatch):
    module = types.ModuleType("weighted_model")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(MODEL, vars(module))
    return module


def run_exported(text):
    exec(text, scope := {})
    next(fn for name, fn in scope.items() if name.startswith("test_"))()


def test_the_weight_nearest_to_a_nan_is_found_saved_replayed_and_exported(model, tmp_path):
    options = {"params": model.weights(), "domain": fixed(), "params_domain": ball(0.6)}
    result = jfuzz.run(model.norm, X, max_findings=1, save_to=tmp_path, **options)
    (finding,) = result.findings
    assert finding.params["var"][1] <= 0 and finding.params["var"][::2].tolist() == [1, 2]
    assert finding.params["order"].tolist() == [0, 1, 2] and (finding.input == X[0]).all()
    assert not np.isfinite(model.norm(finding.params, finding.input)).all()
    assert "params['var'][1] = " in str(result) and finding.site.primitive in ("sqrt", "div")
    assert result.params_of_failures["var"][0, 1] <= 0

    resumed = jfuzz.run(model.norm, X, max_findings=1, resume=tmp_path, **options)
    assert (resumed.findings[0].params["var"] == finding.params["var"]).all()
    with pytest.raises(jfuzz.InputError, match="another domain"):
        jfuzz.run(model.norm, X, resume=tmp_path, **options | {"params_domain": ball(0.5)})
    again = jfuzz.replay(model.norm, tmp_path, params=model.weights())
    assert again.findings[0].params["act"] is jnp.abs and again.failed_seeds.all()
    text = jfuzz.load(tmp_path).findings[0].as_test(params="weighted_model:weights()")
    with pytest.raises(AssertionError):
        run_exported(text)
    exec(MODEL.replace("False", "True"), vars(model))
    run_exported(text)
    assert not jfuzz.replay(model.norm, result).findings


@pytest.mark.slow
def test_plain_params_need_no_import_and_the_shell_moves_them(model, tmp_path, capsys):
    words = "run weighted_model:norm --shape 3 --box 1 2 --params weighted_model:plain() --json"
    more = ["--params-relative", "1", "--max-findings", "1", "--save-to", str(tmp_path)]
    assert _cli.main([*words.split(), *more]) == 1
    assert 0 in json.loads(capsys.readouterr().out)["findings"][0]["params"]["var"]
    with pytest.raises(AssertionError):
        run_exported(jfuzz.load(tmp_path).findings[0].as_test())
    assert _cli.main(["replay", "weighted_model:norm", str(tmp_path)]) == 1


def test_a_seed_keeps_the_params_as_given():
    options = {"params": np.float64([1, 0.8, 0.1]), "objective": objectives.label_changes()}
    result = jfuzz.run(
        lambda w, x: w + 0 * x,
        X,
        domain=fixed(),
        params_domain=ball(0.11),
        max_findings=1,
        **options,
    )
    assert result.findings[0].params.argmax() == 1 and result.findings[0].expected == 0
    assert result.findings[0].params_changes[0].startswith("2 of 3 weights changed")
    assert jfuzz.replay(lambda w, x: w + 0 * x, result, params=options["params"]).findings


def test_a_proof_covers_the_params_too(model):
    claim = {"objective": objectives.non_finite(), "domain": box(0, 3), "params": model.weights()}
    assert jfuzz.verify(model.norm, X, params_domain=ball(0.4), **claim).status == "proved"
    proof = jfuzz.verify(model.norm, X, params_domain=ball(0.6), **claim)
    assert proof.status == "refuted"
    (finding,) = proof.findings
    assert not np.isfinite(model.norm(finding.params, finding.input)).all()


@pytest.mark.parametrize(
    "message, params, domain",
    [
        ("Pass params= too", None, ball(1)),
        ("Python numbers are constants", {"w": 1.0}, ball(1)),
        ("a pytree like params", {"w": X}, {"v": ball(1)}),
        (r"outside params_domain: params\['w'\]\[0, 2\] is 3", {"w": X}, box(0, 2)),
        ("holds NaN", X * np.nan, ball(1)),
        ("is not a domain", X, 0.1),
    ],
)
def test_bad_input_is_explained(message, params, domain):
    with pytest.raises(jfuzz.InputError, match=message):
        jfuzz.run(lambda p, x: x, X, params=params, params_domain=domain)


@pytest.mark.parametrize(
    "shape, dtype, domain, is_inside",
    [
        ((400, 400), "float32", relative(0.5), lambda d, w: (abs(d) <= abs(w) / 2).all()),
        ((160_001,), "bfloat16", ball(0.25), lambda d, w: abs(d).max() <= 0.25),
        ((80_000, 2), "float32", ball(2, norm=2), lambda d, w: np.linalg.norm(d) <= 2),
        ((400, 400), "int8", ball(1), lambda d, w: abs(d).max() <= 1),
    ],
)
def test_a_large_array_has_a_small_code_and_stays_inside(shape, dtype, domain, is_inside):
    random = np.random.default_rng(0)
    w = random.normal(size=shape).astype(jnp.dtype(dtype))
    weights = Weights(domain, Target.of(abs, w, False), arrays_of(w), 1)
    (home,) = (a[0] for a in weights.joined(X).moves)
    moved = jax.jit(lambda code: weights.moved([w], [code], [weights.large[0].region(w)])[0])
    assert home.size < 2000 and (moved(home) == w).all()
    change = np.float64(moved(np.float32(random.uniform(-1, 1, home.shape)))) - np.float64(w)
    assert change.any() and is_inside(change, np.float64(w))


@pytest.mark.slow
def test_a_whole_layer_goes_to_zero():
    random = np.random.default_rng(0)
    params = {name: np.float32(random.normal(size=(400, 400)) / 20) for name in ("up", "down")}

    def update(p, x):
        gradient = jax.grad(lambda up: jnp.sum(jnp.tanh(x @ up) @ p["down"]))(p["up"])
        return gradient / jnp.linalg.norm(gradient)

    options = {"params": params, "domain": box(0.5, 1), "params_domain": relative(1.0)}
    result = jfuzz.run(update, np.full((1, 400), 0.7), max_findings=1, **options)
    (finding,) = result.findings
    assert np.isnan(jax.jit(update)(finding.params, finding.input)).any()
    assert "moved by rows and columns" in result.domain


@pytest.mark.slow
def test_flax_models_move_with_their_gradients_and_their_rows(tmp_path):
    def loss(model, rows):
        return jnp.sqrt(jnp.sum(model(rows) ** 2, -1))

    linear = nnx.Linear(3, 2, use_bias=False, rngs=nnx.Rngs(0))
    options = {"objective": objectives.non_finite_grad(wrt="params"), "batched": True}
    moving = {"domain": fixed(), "params_domain": relative(1.0), "max_findings": 1}
    result = jfuzz.run(loss, X, params=linear, save_to=tmp_path, **options, **moving)
    assert loss(result.findings[0].params, X) == 0 < loss(linear, X)
    assert jfuzz.replay(loss, tmp_path, params=linear, **options).findings

    dense = nn.Dense(1)
    variables = dense.init(jax.random.key(0), X)
    only_bias = {"params": {"kernel": fixed(), "bias": box(-99, 99)}}
    below = objectives.violates(lambda x, y: y < 5)
    moving |= {"params_domain": only_bias}
    (finding,) = jfuzz.run(dense.apply, X, params=variables, objective=below, **moving).findings
    assert (finding.params["params"]["kernel"] == variables["params"]["kernel"]).all()
    assert dense.apply(finding.params, X[0]) >= 5


@pytest.mark.slow
def test_params_and_shapes_move_together():
    domain = {"x": arrays(size(3, 6), box(1, 2)), "n": derived(lambda x: x["x"].size * 1.0)}
    result = jfuzz.run(
        lambda w, x, n: jnp.log(x - w * n),
        params=np.float32(0.2),
        domain=domain,
        params_domain=ball(0.1),
        max_findings=1,
    )
    assert result.findings[0].input["x"].shape == (4,)  # 3 * 0.3 < 1 < 4 * 0.3
