"""A search runs the model as its user does, and says when it tested nothing."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jfuzz
from jfuzz import domains, objectives, strategies
from jfuzz._campaign.compiled import CompiledEngine
from jfuzz._core import clock
from jfuzz._findings.examine import Examiner
from jfuzz.testing import assert_no_findings

ONES, BALL = np.ones((2, 4), np.float32), domains.ball(0.5)
NANS = np.full((4, 2), np.nan, np.float32)
QUICK = {"strategy": strategies.uniform(), "max_executions": 1024}

TESTS_NOTHING = {
    "NaN model": (lambda x: x @ NANS, objectives.label_changes()),
    "one NaN score": (lambda x: x.at[1].set(jnp.nan), objectives.label_changes()),
    "NaN in both": (lambda x: x * jnp.nan, objectives.differs_from(lambda x: x + jnp.nan)),
    "NaN like the seed": (lambda x: x * jnp.nan, objectives.output_changes()),
    "NaN that holds": (lambda x: x * jnp.nan, objectives.violates(lambda x, y: ~(y > 5))),
    "empty property": (lambda x: x, objectives.violates(lambda x, y: y[4:] > 5)),
    "empty output": (lambda x: x[4:], objectives.non_finite()),
}


@pytest.mark.filterwarnings("ignore::jfuzz.HealthWarning")
@pytest.mark.parametrize("name", TESTS_NOTHING)
def test_a_search_that_tested_nothing_does_not_pass(name):
    fn, objective = TESTS_NOTHING[name]
    with pytest.raises(AssertionError, match="tested_nothing"):
        assert_no_findings(fn, ONES, domain=BALL, objective=objective, **QUICK)


def test_a_search_without_executions_does_not_pass():
    with pytest.warns(jfuzz.HealthWarning, match="tested_nothing"), pytest.raises(AssertionError):
        assert_no_findings(jnp.log, ONES, domain=BALL, max_seconds=1e-9, **QUICK)


def test_some_nan_on_both_sides_is_still_a_test():
    fn = lambda x: jnp.log(x - 1)
    result = assert_no_findings(
        fn, ONES, domain=BALL, objective=objectives.differs_from(fn), **QUICK
    )
    assert not result.warnings


def test_a_test_whose_seed_fails_stops_there():
    with pytest.warns(jfuzz.HealthWarning, match="seeds_fail"):
        with pytest.raises(AssertionError, match="at the seeds"):
            assert_no_findings(lambda x: jnp.log(x - 1), ONES, domain=BALL)


@pytest.mark.parametrize(
    "fn, mixes",
    [
        (lambda rows: rows - rows.mean(0), True),
        (lambda rows: rows.cumsum(0), True),
        (lambda rows: jax.nn.softmax(rows @ np.eye(4)), False),
        (lambda rows: rows * jax.random.uniform(jax.random.key(0), rows.shape), False),
    ],
)
@pytest.mark.filterwarnings("ignore::jfuzz.HealthWarning")
def test_batched_rows_that_influence_each_other_get_a_warning(fn, mixes):
    result = jfuzz.run(fn, ONES[:1], batched=True, domain=BALL, **QUICK)
    assert any(warning.startswith("rows_mix") for warning in result.warnings) == mixes


def test_no_doubt_is_raised_about_a_fault_that_was_confirmed():
    @jax.custom_batching.custom_vmap
    def shaky(x):
        return x

    shaky.def_vmap(lambda size, batched, x: (x - 0.3, True))
    result = jfuzz.run(
        lambda x: jnp.log(shaky(x[0]) - 0.6), ONES, domain=BALL, batch_size=16, **QUICK
    )
    assert result.findings and result.unconfirmed and not result.warnings


def test_shared_nnx_variables_stay_shared():
    class Twice(nnx.Module):
        def __init__(self):
            self.first = self.second = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.first(x) - self.second(x)

    options = {"objective": objectives.violates(lambda x, y: 2.5 - jnp.abs(y)), "domain": BALL}
    call, seeds = lambda params, x: params["model"](x), np.ones((1, 8))
    (finding,) = jfuzz.run(call, seeds, params={"model": Twice()}, **options, **QUICK).findings
    np.testing.assert_array_equal(finding.output, Twice()(finding.input))


@pytest.mark.parametrize(
    "setting",
    [
        functools.partial(jax.debug_nans, True),
        functools.partial(jax.debug_infs, True),
        functools.partial(jax.numpy_dtype_promotion, "strict"),
        functools.partial(jax.default_device, "cpu"),
    ],
    ids=["nans", "infs", "strict", "device"],
)
def test_the_users_debugging_settings_do_no_harm(setting):
    with setting():
        result = jfuzz.run(jnp.log, ONES, domain=domains.box(-2, 2), max_findings=1)
        assert "log" in str(result) and "log" in result.findings[0].as_test(fn="jax.numpy:log")
        assert len(jfuzz.replay(jnp.log, result).findings) == 1
        assert jfuzz.coverage.measure(jnp.log, -ONES)
        assert jfuzz.domains.sample(domains.ball(1.0), ONES[0], 2).shape == (2, 4)


def test_resuming_refuses_a_function_whose_outputs_changed(tmp_path):
    def calling(shift):
        host = lambda a: a + np.float32(shift) * (a > 1.5)
        return lambda x: jax.pure_callback(host, x, x, vmap_method="expand_dims")

    seeds, options = np.float32([[1, 1], [1, 2]]), {"domain": BALL, **QUICK}
    jfuzz.run(calling(0), seeds, save_to=tmp_path, **options)
    assert jfuzz.run(calling(0), seeds, resume=tmp_path, **options).executions == 1024
    with pytest.raises(jfuzz.InputError, match="another function"):
        jfuzz.run(calling(5), seeds, resume=tmp_path, **options)


def test_work_on_a_finding_ends_with_its_allowance_and_leaves_the_search_its_time(monkeypatch):
    def decay(x):
        return jax.lax.scan(lambda y, _: (jnp.sqrt(y), None), x - 0.6, length=5000)[0]

    # Only locating takes time on this clock: the whole allowance for each tape.
    now, record = [0.0], jfuzz._jaxpr.running.tape.Recorder.record

    def slow(*args):
        now[0] += clock.FINDING_SECONDS
        return record(*args)

    monkeypatch.setattr(jfuzz._jaxpr.running.tape.Recorder, "record", slow)
    monkeypatch.setattr(clock.time, "perf_counter", lambda: now[0])
    options = {"strategy": strategies.uniform(), "max_executions": 64, "batch_size": 16}
    result = jfuzz.run(decay, ONES[:1], domain=BALL, max_seconds=1, **options)
    assert result.stop_reason == "max_executions" and result.seconds < clock.FINDING_SECONDS + 1
    assert result.findings[0].site.primitive == "scan"


@pytest.mark.filterwarnings("ignore::jfuzz.HealthWarning")
def test_what_failed_before_the_time_ended_is_reported_or_counted(monkeypatch):
    now, advance, confirm = [0.0], CompiledEngine.advance, Examiner.confirm

    def taking(seconds, fn):
        def slow(*args):
            now[0] += seconds
            return fn(*args)

        return slow

    def run():
        options = {"domain": domains.box(-9, 1), "per_seed": 1, "max_seconds": 1}
        return jfuzz.run(jnp.log, np.ones((100, 4)), strategy=strategies.uniform(), **options)

    monkeypatch.setattr(clock.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(CompiledEngine, "advance", taking(2.0, advance))
    result = run()
    assert result.failed_seeds.all() and not result.warnings
    monkeypatch.setattr(Examiner, "confirm", taking(0.2, confirm))
    result = run()
    (warning,) = result.warnings
    assert warning.startswith(f"unexamined: the time ended before {(~result.failed_seeds).sum()} ")
