"""A search passes only what it checked, on the function as its user runs it."""

import contextlib
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.experimental import checkify, io_callback

import jfuzz
from jfuzz import domains, objectives, references
from jfuzz.testing import assert_no_findings

pytestmark = pytest.mark.filterwarnings("ignore::jfuzz.HealthWarning")
ONES, UNIT = np.ones((1, 2), np.float32), domains.box(0, 1)
SHORT = {"max_executions": 256, "max_findings": 1}


def endless(x):
    return lax.while_loop(lambda v: v > 0.5, lambda v: v * v, 2 * x[0])


def with_unknown_callback(x):
    jax.debug.callback(lambda v: np.linalg.inv(np.diag(v)), x)
    return x


@pytest.mark.parametrize(
    "warning, fn, options",
    [
        ("endless_loop", endless, {"seeds": 0 * ONES, "domain": UNIT}),
        ("callback_skipped", with_unknown_callback, {"seeds": ONES, "domain": UNIT}),
        (
            "shapes_refused",
            lambda x: x @ ONES[0],
            {"domain": domains.arrays(domains.size(1, 2), UNIT)},
        ),
    ],
)
def test_what_went_unchecked_is_inconclusive_until_it_is_allowed(warning, fn, options):
    with pytest.raises(AssertionError, match=f"(?s)Inconclusive.*{warning}"):
        assert_no_findings(fn, **options, **SHORT)
    assert assert_no_findings(fn, allow=[warning], **options, **SHORT).status == "inconclusive"


def test_only_such_warnings_can_be_allowed():
    with pytest.raises(jfuzz.InputError, match="mixed_scales"):
        assert_no_findings(jnp.sin, ONES, allow=["mixed_scales"])


def test_a_seed_is_judged_as_jit_compiles_it():
    def fn(x):
        return jnp.sqrt(jnp.abs(x[0]) * x[0] - jnp.abs(x[1]) * x[1])

    seeds = np.float32(np.linspace(1.01, 1.99, 32)[:, None] * ONES)
    is_nan = np.array([np.isnan(jax.jit(fn)(seed)) for seed in seeds])
    fixed_pair = lambda x: fn(x["pair"]) + 0 * x["free"]
    seeds = {"pair": seeds, "free": np.zeros(32, np.float32)}
    still = {"domain": {"pair": domains.fixed(), "free": UNIT}, "max_executions": 64}
    assert jfuzz.run(fixed_pair, seeds, **still).status == ("failed" if is_nan.any() else "passed")


def test_a_callback_that_logs_is_left_out_and_named():
    written = []

    def fn(x):
        jax.debug.callback(lambda v: written.append(v), x)
        io_callback(lambda v: written.append(v), None, x, ordered=True)
        return x

    result = jfuzz.run(fn, ONES, domain=UNIT, **SHORT)
    assert result.status == "passed" and not written and "logging_skipped" in str(result)


@pytest.mark.parametrize("call", ["run", pytest.param("verify", marks=pytest.mark.slow)])
def test_what_a_step_writes_into_its_model_counts(call):
    def step(model, optimizer, x):
        loss, gradient = nnx.value_and_grad(lambda m: jnp.sqrt(jnp.square(m(x)).sum()))(model)
        optimizer.update(model, gradient)
        return loss

    model = nnx.Linear(2, 1, use_bias=False, rngs=nnx.Rngs(0))
    params = model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    outcome = getattr(jfuzz, call)(
        step, 0 * ONES, params=params, domain=UNIT, objective=objectives.non_finite()
    )
    assert "writes the bad value" in " ".join(str(outcome).split())
    assert np.isfinite(model.kernel[...]).all()


def test_replay_checks_each_shape_also_after_saving(tmp_path):
    domain = domains.arrays(domains.size(1, 3), domains.box(-1, 1))
    jfuzz.run(jnp.sqrt, domain=domain, max_executions=768, save_to=tmp_path / "run")
    for unmended in (1, 2, 3):
        fn = lambda x, n=unmended: jnp.sqrt(x) if len(x) == n else x
        assert jfuzz.replay(fn, tmp_path / "run").status == "failed"
    assert jfuzz.replay(jnp.abs, tmp_path / "run").status == "passed"


def test_replay_calls_no_model_fixed_that_gives_only_nan():
    options = {"domain": domains.ball(1), "objective": objectives.label_changes(), **SHORT}
    result = jfuzz.run(lambda x: x, np.float32([[1, 0.5]]), **options)
    assert jfuzz.replay(lambda x: jnp.sqrt(-1 - x * x), result).status != "passed"


def test_a_changed_label_needs_a_domain():
    with pytest.raises(jfuzz.InputError, match="ball"):
        jfuzz.run(lambda x: x, np.eye(2), objective=objectives.label_changes())


@jfuzz.testing.fuzz({"x": domains.arrays(2, UNIT)}, max_executions=64)
@mock.patch("os.getcwd")
def test_fuzz_takes_a_test_whose_arguments_a_mock_fills(getcwd, x):
    assert isinstance(getcwd, mock.Mock)
    return x


def test_sizes_too_large_to_vary_are_refused():
    with pytest.raises(jfuzz.InputError, match="Lower the sizes"):
        jfuzz.run(jnp.log, domain=domains.arrays(domains.size(1, 10**7), UNIT))


def test_an_empty_input_has_a_picture():
    result = jfuzz.run(jnp.mean, domain=domains.arrays(domains.size(0, 1), UNIT), max_findings=1)
    assert result.findings[0].input.size == 0 and "<img" in result.to_html()


def draws(key, way):
    first, second = jax.random.split(key)
    if way == "in a loop":
        return lax.scan(lambda _, n: (None, jax.random.normal(first)), None, length=3)[1]
    if way == "folded in a loop":
        step = lambda _, n: (None, jax.random.normal(jax.random.fold_in(first, n)))
        return lax.scan(step, None, jnp.arange(3))[1]
    if way == "in two branches":
        return lax.cond(jax.random.bernoulli(first), jax.random.normal, jax.random.uniform, second)
    if way == "recomputed":
        return jax.grad(jax.checkpoint(lambda a: jnp.sin(a * jax.random.normal(first))))(1.0)
    other = {"twice": first, "after splitting": key, "apart": second}[way]
    level = jax.random.beta(first, 1.0, 2.0) if way == "apart" else jax.random.uniform(first)
    return level, jax.random.normal(other, (2,))


@pytest.mark.parametrize(
    "way, status",
    [
        *((way, "failed") for way in ("twice", "after splitting", "in a loop")),
        *((way, "passed") for way in ("folded in a loop", "in two branches", "recomputed")),
        pytest.param("apart", "passed", marks=pytest.mark.slow),
    ],
)
def test_a_key_that_is_used_again_is_an_error(way, status):
    fn, errors = lambda key: draws(key, way), objectives.runtime_error()
    result = jfuzz.explain(fn, jax.random.key(0), objective=errors)
    assert result.status == status and ("used before" in str(result)) == (status == "failed")


@pytest.mark.parametrize("hooks", [["profile"], ["trace"], ["profile", "trace"]])
def test_a_profiler_or_a_debugger_keeps_its_hook_and_modules_keep_their_names(hooks):
    class Model(nnx.Module):
        def __init__(self):
            self.norm = nnx.LayerNorm(2, epsilon=0.0, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.norm(x)

    model, hook = Model(), lambda *event: None
    with contextlib.ExitStack() as stack:
        for name in hooks:
            stack.callback(getattr(sys, f"set{name}"), getattr(sys, f"get{name}")())
            getattr(sys, f"set{name}")(hook)
        (finding,) = jfuzz.explain(lambda model, x: model(x), ONES[0], params=model).findings
        kept = [getattr(sys, f"get{name}")() for name in hooks]
    assert kept == [hook] * len(hooks) and finding.site.module_path == "Model/norm"


class Keeper(nnx.Module):
    def __init__(self):
        self.scale, self.kept = nnx.Param(jnp.full(4, 1.001)), nnx.BatchStat(jnp.zeros(4))


@pytest.mark.parametrize(
    "copy", [lambda f: references.in_dtype(f, "bfloat16"), lambda f: references.as_on(f, "tpu")]
)
def test_a_copy_of_a_step_writes_what_the_step_does(copy):
    @nnx.jit
    def step(model, x):
        model.kept[...] = jnp.log(x * model.scale[...])
        return x.sum()

    model, x = Keeper(), np.full(4, 2, np.float32)
    result = jfuzz.run(copy(step), x[None], params=model, domain=domains.box(-3, 3), max_findings=1)
    assert result.status == "failed" and not model.kept[...].any()
    copy(step)(model, x)
    np.testing.assert_allclose(model.kept[...], np.log(2.002), rtol=1e-2)
    assert (model.scale[...] == np.float32(1.001)).all()


def test_an_index_out_of_bounds_counts_if_it_reaches_only_the_state():
    def step(model, place):
        model.kept[...] = model.kept[...].at[place].set(1)
        return model.scale[0]

    options = {"params": Keeper(), "objective": objectives.runtime_error()}
    assert jfuzz.explain(step, np.int32(3), **options).status == "passed"
    assert "out of bounds" in str(jfuzz.explain(step, np.int32(9), **options))


@pytest.mark.slow
def test_a_square_that_overflows_in_float32_and_leaves_zeros_is_found():
    def unit(x):
        return x / jnp.sqrt((x * x).sum())

    given = jfuzz.explain(unit, np.float32([1e20, 1]))
    found = jfuzz.run(unit, np.ones((1, 2), np.float32), domain=domains.box(1, 1e20), **SHORT)
    assert [r.findings[0].objective for r in (given, found)] == ["hidden_overflow"] * 2


def searched(fn, seeds, bounds, **options):
    return jfuzz.run(fn, seeds, domain=domains.box(*bounds), max_findings=1, **options)


def test_a_variable_that_a_step_creates_counts():
    def step(model, x):
        model.auxiliary = nnx.Intermediate(jnp.log(x))
        return 2 * x

    assert searched(step, np.float32([[1]]), (-1, 1), params=nnx.Module()).status == "failed"


def test_an_infinity_that_a_step_leaves_in_its_state_is_no_finding():
    def step(best, x):
        best[...] = best[...].at[0].min(x.sum())
        return x

    options = {"params": nnx.Variable(jnp.full(3, jnp.inf)), "max_executions": 256}
    assert searched(step, np.float32([[1]]), (-1, 1), **options).status == "passed"


def test_a_failed_check_is_a_finding_under_any_objective():
    def total(p):
        checkify.check(p.sum() > -1.9, "too low")
        return p.sum()

    result = searched(total, np.float32([[1, 1]]), (-1, 1))
    (finding,) = result.findings
    assert finding.input.sum() <= -1.9 and "too low" in str(finding)
    assert finding.site.source.startswith("checkify.check")
    assert jfuzz.replay(total, result).status == "failed"
    assert searched(total, np.float32([[1, 1]]), (0, 1), max_executions=256).status == "passed"


@pytest.mark.slow
def test_an_overflow_that_is_handled_or_changes_nothing_is_no_finding():
    def scaled_step(x):
        gradient = jnp.float32(x * 1024) / 1024
        return jnp.where(jnp.isfinite(gradient).all(), 1 - gradient, 1)

    for fn in scaled_step, lambda x: 1 / (1 + x**2):
        result = searched(fn, np.float16([[1, 2]]), (-1000, 1000), max_executions=2048)
        assert result.status == "passed"


@pytest.mark.filterwarnings("ignore:not_vectorized")
def test_an_operation_that_vmap_takes_only_with_all_operands_is_searched():
    experts = lambda x: jnp.sqrt(lax.ragged_dot(x, jnp.ones((2, 2, 2)), jnp.int32([1, 2])))
    assert searched(experts, np.ones((1, 3, 2), np.float32), (-1, 1)).status == "failed"


@pytest.mark.slow
def test_an_overflow_that_ruins_only_what_a_step_writes_is_found():
    def step(cache, x):
        square = jnp.sum(x * x)
        cache[...] = x * lax.rsqrt(square + 1)
        return x

    cache = nnx.Cache(jnp.zeros(2, np.float16))
    (finding,) = searched(step, np.float16([[1, 2]]), (-1000, 1000), params=cache).findings
    assert finding.objective == "hidden_overflow" and "x * x" in finding.site.source
    assert "what the step writes" in str(finding)


def accumulate(total, x):
    total[...] += x.sum()


@pytest.mark.parametrize(
    "check",
    [
        lambda *a, **k: jfuzz.run(*a, objective=objectives.output_changes(), **k),
        lambda *a, **k: jfuzz.verify(*a, objective=objectives.output_changes(), **k),
        lambda fn, seeds, **k: jfuzz.compare(fn, lambda total, x: None, seeds, **k),
        lambda fn, seeds, **k: jfuzz.compare(fn, lambda total, x: None, seeds, atol=0.1, **k),
        jfuzz.output_range,
    ],
)
def test_a_check_of_the_output_refuses_a_step_that_has_none(check):
    with pytest.raises(jfuzz.InputError, match="returns no arrays"):
        check(accumulate, ONES, params=nnx.Cache(jnp.zeros(())), domain=UNIT)
