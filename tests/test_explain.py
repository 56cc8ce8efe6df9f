"""Each function marks the line at fault with a comment."""

import importlib
import pickle
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax import lax

import jfuzz
from jfuzz import domains, objectives
from jfuzz._jaxpr.running import tape
from jfuzz.training import Monitor

TOKENS = np.int32([[3, 4, 0], [5, 6, 7], [0, 0, 0], [9, 0, 0]])
TABLE = np.float32(np.random.default_rng(0).normal(size=(12, 8)))


def explained(fn, x, **options):
    (finding,) = jfuzz.explain(fn, x, **options).findings
    return finding


def test_a_step_may_return_a_model_with_functions_among_its_leaves():
    def step(model, x):  # As under Equinox's filter_jit.
        return model | {"w": model["activation"](model["w"] - x)}

    finding = explained(step, np.float32([1, 3]), params={"w": jnp.ones(2), "activation": jnp.sqrt})
    assert finding.site.primitive == "sqrt" and finding.output["activation"] is None


def pooled(table, tokens):
    real = tokens != 0
    mean = (table[tokens] * real[..., None]).sum(1) / jnp.maximum(real.sum(1, keepdims=True), 1)
    return (mean / (jnp.linalg.norm(mean, axis=-1, keepdims=True) + 1e-6)).sum()  # here


@pytest.mark.parametrize("in_bounded_memory", [False, True])
def test_a_bad_gradient_gets_its_line_and_its_row(in_bounded_memory, monkeypatch):
    monkeypatch.setattr(tape, "_MOST_BYTES", 0 if in_bounded_memory else tape._MOST_BYTES)
    finding = explained(pooled, TOKENS, params=TABLE)
    assert finding.objective == "non_finite_grad" and finding.site.source.endswith("# here")
    assert finding.site.backward and finding.site.chain[0].operands == ("0.5", "0")
    assert finding.culprits == ("x[2]",)


def test_an_example_that_passes_has_no_finding_and_says_what_was_checked():
    result = jfuzz.explain(pooled, TOKENS[:2], params=TABLE)
    assert not result.findings and result.objectives == ("non_finite", "non_finite_grad")
    with pytest.warns(jfuzz.HealthWarning, match="NaN in x"):
        assert not jfuzz.explain(lambda x: x[0], np.float32([1, np.nan])).findings
    with pytest.warns(jfuzz.HealthWarning, match="gradient_unchecked"):
        jfuzz.explain(lambda x: lax.while_loop(lambda s: s < 2, lambda s: s + 1, x), 0.0)
    with pytest.raises(jfuzz.InputError, match="explain has no seed"):
        jfuzz.explain(jnp.sin, np.ones(2), objective=objectives.label_changes())


def test_what_was_bad_already_is_said_first():
    lookup = lambda p, batch: jnp.take(p["table"], batch["ids"], axis=0) * batch["scale"][:, None]
    batch = {"ids": np.int32([0, 1, 2]), "scale": np.float32([1, np.inf, 1])}
    broken = TABLE.copy()
    broken[2] = np.nan
    finding = explained(lookup, batch, params={"table": broken, "unused": broken})
    assert finding.culprits == ("params['table']", "x['scale'][1]")
    assert "params['table'] holds NaN" in str(finding).splitlines()[0]
    assert "out of bounds" not in str(finding)
    closed_over = explained(lambda ids: jnp.take(broken, ids, axis=0), batch["ids"])
    assert "closes over" in str(closed_over) and "out of bounds" not in str(closed_over)
    assert explained(lambda x: x, np.float32([0, np.nan])).culprits == ("x[1]",)


def test_a_fault_in_the_weights_alone_is_named_where_it_begins():
    def scaled(p, x):
        spread = jnp.sqrt(p["variance"])  # here
        return x / spread + p["shift"]

    finding = explained(scaled, np.ones(2), params={"variance": -np.ones(2), "shift": np.ones(2)})
    assert finding.site.source.endswith("# here") and finding.culprits == ("params['variance']",)


BATCH = np.float32(np.arange(1, 25).reshape(6, 4) / 4)
LABELS = np.int32([0, 1, 2, 3, 0, 1])
DEPENDENCIES = {
    "product": lambda x: x @ np.ones((4, 3), "f") - 14.4,
    "mean over rows": lambda x: (x - x.mean(0)) ** 2 - 0.3,
    "picked by label": lambda x: (x[np.arange(6), LABELS] - 2.7) ** 2 - 0.1,
    "moved about": lambda x: jnp.abs(jnp.concatenate([x[::-1].T.reshape(-1), x[0]]) - 4) - 0.1,
    "sorted and summed": lambda x: jnp.cumsum(jnp.sort(x, 1), 1) - 0.3,
    "scanned": lambda x: lax.scan(lambda c, a: (c + a,) * 2, jnp.zeros(6), x.T)[1] - 0.3,
    "in a branch": lambda x: lax.cond(True, lambda: 5.9 - x, lambda: x),
}


@pytest.mark.parametrize("name", DEPENDENCIES)
def test_the_rows_are_those_that_move_the_bad_values_most(name):
    inner = DEPENDENCIES[name]
    bad = np.asarray(inner(BATCH) < 0)
    slopes = np.abs(jax.jit(jax.jacfwd(inner))(BATCH))[bad].reshape(-1, 6, 4).max(2)
    expected = tuple(f"x[{row}]" for row in np.unique(slopes.argmax(1)))
    assert 0 < len(expected) < 6
    assert explained(lambda x: jnp.log(inner(x)), BATCH).culprits == expected


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [20, 30_000])
def test_a_loop_gives_the_first_bad_iteration_and_its_row(length, reverse):
    def total(xs):
        def step(carry, x):
            old, _ = carry
            new = old + jnp.log(x)  # here
            return (new, old), None

        return lax.scan(step, (0.0, 0.0), xs, reverse=reverse)[0][1]

    xs, rows = np.ones(length, np.float32), [length // 3, length // 2]
    xs[rows] = -1
    finding = explained(total, xs)
    assert finding.site.source.endswith("# here") and finding.site.iteration == (rows[reverse],)
    assert finding.culprits == (f"x[{rows[reverse]}]",)


def test_a_long_while_loop_gives_its_iteration():
    def grown(x):
        return lax.while_loop(lambda s: s[0] < 50_000, lambda s: (s[0] + 1, s[1] * x), (0, x))[1]

    x, count, value = np.float32(1.003), 0, np.float32(1.003)
    with np.errstate(over="ignore"):
        while np.isfinite(value := value * x):
            count += 1
    assert explained(grown, x).site.iteration == (count,)


def linen_step(state, tokens, labels):
    def loss(params):
        total = state.apply_fn({"params": params}, tokens).sum(1)
        logits = total / (tokens != 0).sum(1, keepdims=True)  # here
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    value, gradients = jax.value_and_grad(loss)(state.params)
    return state.apply_gradients(grads=gradients), value


def test_a_linen_train_step():
    model, labels = nn.Embed(12, 8), np.int32([0, 1, 2, 3])
    state = TrainState.create(apply_fn=model.apply, params={"embedding": TABLE}, tx=optax.adam(0.1))
    step = jax.jit(linen_step, donate_argnums=0)
    finding = explained(step, (TOKENS, labels), params=state)
    assert finding.site.source.endswith("# here") and finding.culprits == ("x[0][2]",)
    assert [frame.source.split(" = ")[0] for frame in finding.site.stack] == [
        "value, gradients",
        "logits",
    ]
    # Its own gradient would be NaN, through Adam's root of the unused rows' zeros.
    assert not jfuzz.explain(step, (TOKENS + 1, labels), params=state).findings
    moments = state.opt_state[0]._replace(nu={"embedding": TABLE * np.nan})
    spoiled = state.replace(opt_state=(moments, *state.opt_state[1:]))
    culprits = explained(step, (TOKENS + 1, labels), params=spoiled).culprits
    assert culprits == ("params.opt_state[0].nu['embedding']",)


class Pool(nnx.Module):
    def __call__(self, h):
        return jnp.linalg.norm(h, axis=-1)  # here


class Model(nnx.Module):
    def __init__(self):
        self.layers = nnx.List([nnx.Linear(3, 2, rngs=nnx.Rngs(0)), Pool()])

    def __call__(self, x):
        return self.layers[1](self.layers[0](x))


@nnx.jit
def nnx_step(model, optimizer, batch):
    loss, gradients = nnx.value_and_grad(lambda model: model(batch).mean())(model)
    optimizer.update(model, gradients)
    return loss


def nnx_params():
    model = Model()
    return model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)


def test_an_nnx_train_step_whose_loss_is_finite():
    batch, params, trained = np.float32(TOKENS), nnx_params(), nnx_params()
    assert np.isfinite(nnx_step(*trained, batch)) and np.isnan(trained[0](batch)).all()
    result = jfuzz.explain(nnx_step, batch, params=params)
    (finding,) = result.findings
    assert finding.site.source.endswith("# here") and finding.site.module_path == "Model/layers/1"
    assert finding.culprits[0] == "x[2]" and "writes the bad value" in str(result)
    assert np.isfinite(params[0](batch)).all()
    assert jfuzz.replay(nnx_step, result, params=params).findings
    test = {}
    exec(finding.as_test(fn=f"{__name__}:nnx_step", params=f"{__name__}:nnx_params()"), test)
    with pytest.raises(AssertionError):
        test["test_nnx_step_non_finite"]()
    later = explained(nnx_step, batch, params=trained)
    assert later.culprits[0] == "params[0].layers[0].kernel"


def test_the_users_line_stands_beside_any_librarys(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "densities.py").write_text(
        "import jax\ndef log_of(x):\n    return jax.numpy.log(x)\n"
    )
    monkeypatch.syspath_prepend(folder)
    library = importlib.import_module("densities")
    monkeypatch.delitem(sys.modules, "densities")
    text = str(explained(lambda x: library.log_of(x - 1), 1.0))
    assert "densities.py:3" in text and "library.log_of(x - 1)" in text
    site = explained(
        lambda x: nn.LayerNorm(0.0, use_bias=False, use_scale=False).apply({}, x), np.ones(2)
    ).site
    assert site.file == __file__ and "rsqrt" in site.library.source


def test_the_plot_shows_each_layer_against_its_limit():
    def layers(x):
        for gain in (8, 16, 1024):
            with jax.named_scope(f"times {gain}"):
                x = x * gain
        return x

    result = pickle.loads(pickle.dumps(jfuzz.explain(layers, np.float16([0.5, -1]))))
    forward = result.readings.curves[0]
    assert result.readings.layers[:3] == ("times 8", "times 16", "times 1024")
    assert forward.values[:3] == (8, 128, None) and result.readings.limits[0] == 65504
    assert "data:image/png" in result.to_html()


def test_the_plot_of_a_search_follows_the_site_from_the_seed():
    result = jfuzz.run(jnp.log, np.float32([2]), domain=domains.box(-1, 3), max_findings=1)
    operand, value = result.findings[0].site.readings.curves
    way = np.linspace(2, float(result.findings[0].input), len(operand.values))
    np.testing.assert_allclose(operand.values, way, atol=1e-6)
    assert value.values[0] == pytest.approx(np.log(2)) and value.values[-1] is None
    assert "operand of log" in result.plot().axes[0].get_title()


def test_a_monitor_explains_a_real_batch(caplog):
    loss = lambda w, batch: jnp.log(batch @ w).mean()
    monitor, w = Monitor(loss, domain=domains.ball(0.1), every=1, steps=1), np.ones(4, np.float32)
    monitor(w, BATCH)
    assert monitor.explanation is None
    for row, flaw in ((4, -100), (1, np.nan)):
        batch = BATCH.copy()
        batch[row, 0] = flaw
        monitor(w, batch)
        assert monitor.explanation.findings[0].culprits[0] == f"x[{row}]"
        assert f"x[{row}]" in caplog.text


def test_weights_that_blew_up_come_first():
    def deep(layers, x):
        for w in layers:
            x = x @ w
        return x * x

    layers = [np.eye(4, dtype=np.float32) * gain for gain in (1, 1e25, 1, 1)]
    assert explained(deep, BATCH, params=layers).culprits[:2] == ("params[1]", "params[3]")
