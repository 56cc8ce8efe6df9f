"""`on_host` in this process. Each finding is checked by calling the plain function."""

import asyncio
import collections
import ctypes
import dataclasses
import decimal
import math
import signal
import sys
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import jfuzz
from jfuzz import InputError, domains, objectives, on_host, references, strategies

SEEDS, BOX = np.zeros((2, 4), np.float32), domains.box(-1, 1)
CENTRE = np.array([0.3, -0.6, 0.1, 0.7])
pytestmark = pytest.mark.filterwarnings("error::jfuzz.HealthWarning", "ignore:not_widened")


def run(fn, objective, seeds=SEEDS, **options):
    options = {"domain": BOX, "max_executions": 2000, "max_findings": 1} | options
    return jfuzz.run(fn, seeds, objective=objective, **options)


def distance(x):
    assert type(x) is np.ndarray
    return math.dist(x, CENTRE)


def is_far(x, y):
    return y > 0.05


def called_is_far(x, y):
    return float(y) - 0.05


def two_faults(x):
    if x[0] > 0.9:
        raise KeyError("too large")
    if x[1] < -0.9:
        np.linalg.cholesky(-np.eye(2))


def fails_as_a_test(text):
    exec(text, scope := {})
    (test,) = (value for name, value in scope.items() if name.startswith("test_"))
    try:
        test()
    except Exception as error:
        return error


@pytest.mark.parametrize("prop", [is_far, called_is_far])
def test_a_margin_leads_to_one_input_in_half_a_million(prop):
    (found,) = run(on_host(distance), objectives.violates(prop)).findings
    assert distance(np.asarray(found.input)) == found.output <= 0.05
    assert isinstance(fails_as_a_test(found.as_test()), AssertionError)
    assert fails_as_a_test(found.as_test(fn="builtins:len")) is None


def test_no_input_is_called_twice_and_none_beyond_the_budget():
    calls = []

    def wipes(x):
        calls.append(x.tobytes())
        total, x[:] = x.sum(), 9
        return total

    result = run(on_host(wipes), objectives.violates(lambda x, y: 5 - x), max_executions=150)
    assert result.executions == 150 and not result.findings
    assert 100 < len(calls) == len(set(calls)) <= 151


def test_ctrl_c_ends_the_search_after_the_call_in_progress():
    calls = []

    def interrupted(x):
        calls.append(x)
        if len(calls) == 20:
            signal.raise_signal(signal.SIGINT)

    result = run(on_host(interrupted), objectives.crashes(), batch_size=64)
    assert result.stop_reason == "interrupted" and len(calls) == 20 and result.executions < 40


def test_exceptions_are_told_apart_shrunk_saved_replayed_and_explained(tmp_path):
    fn = on_host(two_faults)
    run(fn, objectives.crashes(), max_findings=2, save_to=tmp_path / "run")
    found = {f.site.primitive: f for f in jfuzz.load(tmp_path / "run").findings}
    own, library = found["KeyError"], found["LinAlgError"]
    assert np.allclose(own.input, [0.91, 0, 0, 0], atol=0.01)
    assert np.allclose(library.input, [0, -0.91, 0, 0], atol=0.01)
    assert own.site.source.startswith("raise") and "KeyError: 'too large'" in own.site.traceback
    assert library.site.source.startswith("np.linalg") and "numpy" in library.site.library.file
    assert len(jfuzz.replay(fn, tmp_path / "run").findings) == 2
    assert not jfuzz.replay(on_host(distance), tmp_path / "run").findings
    assert jfuzz.explain(fn, own.input).findings[0].site.line == own.site.line
    assert not jfuzz.explain(fn, SEEDS[0]).findings
    assert isinstance(fails_as_a_test(own.as_test()), KeyError)


def test_an_exception_is_a_crash_under_any_objective_and_blames_only_its_row():
    def rows(scale, a, b):
        assert scale.dtype == np.float64 and a.ndim == 2
        if (a[:, 0] > 0.9).any():
            raise OverflowError
        return {"log": np.log(scale + b)}

    options = {"params": np.float64(0.9), "batched": True, "max_findings": 2}
    result = run(on_host(rows), None, (SEEDS, SEEDS), **options)
    found = {f.objective: f.input for f in result.findings}
    assert found["crashes"][0][0] > 0.9 and found["non_finite"][1].min() <= -0.9
    assert not result.unconfirmed


def test_float64_outputs_keep_their_range_and_their_last_bits():
    assert not run(on_host(lambda x: 1e300 * np.float64(x)), None, max_executions=20).findings
    drifts = on_host(lambda x: 1 + 1e-12 * np.float64(x[0]))
    (found,) = run(drifts, objectives.output_changes(atol=9e-13, rtol=0)).findings
    assert abs(found.input[0]) >= 0.899


def test_seeds_arrive_in_their_own_dtypes_and_findings_keep_them(tmp_path):
    seeds = {"x": np.array([[0.1]]), "id": np.array([2**40 + 1]), "small": np.float32([0.5])}
    calls = []

    def grows(x, id, small):
        calls.append((x.dtype, id.dtype, small.dtype, jax.enable_x64.value, x[0], int(id)))
        return math.exp(x[0])

    domain = {"x": domains.box(0, 1000), "id": domains.fixed(), "small": BOX}
    result = run(fn := on_host(grows), None, seeds, domain=domain, save_to=tmp_path / "run")
    (found,) = result.findings
    assert calls[0][4:] == (0.1, 2**40 + 1)
    assert found.input["x"][0] > math.log(sys.float_info.max) and found.input["id"] == 2**40 + 1
    assert found.input["x"][:1].dtype == result.failures.inputs["x"][0].dtype == np.float64
    assert jfuzz.replay(fn, tmp_path / "run").findings and str(result)
    assert not jfuzz.explain(fn, found.input | {"x": np.array([700.0])}).findings
    assert {call[:4] for call in calls} == {(*map(np.dtype, "dlf"), False)}


def exp_in_float64(x):
    assert x.dtype == np.float64
    return np.minimum(np.exp(x), 2)


def test_a_host_reference_of_a_traced_function_gets_float64_too(tmp_path):
    differs = objectives.differs_from(on_host(exp_in_float64))
    (found,) = run(jnp.exp, differs, np.zeros((1, 2)), save_to=tmp_path / "run").findings
    assert found.output.dtype == np.float32 and found.input.max() > math.log(2)
    mended = lambda x: jnp.minimum(jnp.exp(x), 2)
    assert not jfuzz.replay(mended, tmp_path / "run", objective=differs).findings
    assert "the reference gives 2" in str(fails_as_a_test(found.as_test(fn="jax.numpy:exp")))


@dataclasses.dataclass(slots=True)
class State:
    name: str
    speed: object


def in_a_ring(value):
    ring = types.SimpleNamespace(value=value)
    ring.next = ring
    return ring


@pytest.mark.parametrize(
    "holding",
    [
        lambda v: State("car", [State("wheel", np.array([v]))]),
        in_a_ring,
        lambda v: [[1.0], [2.0, v]],
        lambda v: {1: v, "text": "ok"},
        lambda v: collections.UserDict(a=collections.deque([{v}])),
        lambda v: pd.DataFrame({"name": ["a"], "value": [v]}),
        lambda v: np.array([("a", v)], "U1,f8"),
        lambda v: scipy.sparse.csr_array([[v]]),
        lambda v: (decimal.Decimal(v), 10**400, np.ma.masked_invalid([math.nan])),
        lambda v: {"a": v}.values(),
        np.longdouble,
        ctypes.c_double,
    ],
)
def test_a_nan_is_seen_in_whatever_holds_it(holding):
    fn = on_host(lambda x: (1.0, holding(float(x))))
    assert jfuzz.explain(fn, math.nan).findings and not jfuzz.explain(fn, 2.0).findings


def test_a_generator_is_run_to_its_end():
    assert jfuzz.explain(on_host(lambda x: (1 / float(a) for a in x)), [1.0, 0.0]).findings


def test_a_search_reads_an_object_that_each_call_changes():
    state = State("car", 0.0)

    def step(x):
        state.speed = math.nan if x[0] > 0.9 else float(x[0])
        return state

    assert run(on_host(step), None, batch_size=32).findings[0].input[0] > 0.9
    slow = objectives.violates(lambda x, y: not y.speed < -0.9)
    assert run(on_host(step), slow, batch_size=32).findings[0].input[0] < -0.9


def test_an_output_that_cannot_be_read_is_named():
    with pytest.warns(jfuzz.HealthWarning, match="output_unread: .* lock"):
        run(on_host(lambda x: (x, threading.Lock())), None, max_executions=20)


def test_the_users_errstate_holds_in_the_function():
    with np.errstate(over="raise"):
        (found,) = jfuzz.explain(on_host(lambda x: 1 / np.exp(x)), np.float32(100)).findings
    assert found.site.primitive == "FloatingPointError"


@pytest.mark.parametrize("error", [asyncio.CancelledError, GeneratorExit, pytest.fail.Exception])
def test_an_exception_of_any_class_is_a_crash(error):
    def raises(x):
        raise error()

    assert jfuzz.explain(on_host(raises), 0.0).findings[0].site.primitive == error.__name__


@pytest.mark.parametrize("code", [None, 3])
def test_an_exit_ends_the_program_and_never_as_a_success(code):
    with pytest.raises(SystemExit) as stop:
        run(on_host(lambda x: sys.exit(code)), objectives.crashes())
    assert stop.value.code


def clipped(x):
    return jnp.minimum(x, 0.9)


@pytest.mark.parametrize(
    "fn, reference",
    [
        (clipped, on_host(np.copy)),
        pytest.param(on_host(np.copy), lambda x: clipped(x.at[0].add(0)), marks=pytest.mark.slow),
        pytest.param(on_host(np.copy), lambda x: np.minimum(x, 0.9), marks=pytest.mark.slow),
    ],
)
def test_either_side_of_a_comparison_may_be_on_the_host(fn, reference):
    result = run(fn, differs := objectives.differs_from(reference))
    assert result.findings[0].input.max() > 0.9 and np.count_nonzero(result.findings[0].input) == 1
    assert jfuzz.replay(fn, result, objective=differs).findings


@pytest.mark.slow
def test_each_seed_gets_its_label_changed():
    weights, seeds = np.random.default_rng(0).normal(size=(2, 4, 4))
    options = {"domain": domains.ball(1.0), "per_seed": 1, "max_findings": None}
    result = run(on_host(lambda x: x @ weights), objectives.label_changes(), seeds, **options)
    assert result.stop_reason == "seeds_done"
    assert ((result.failures.inputs @ weights).argmax(1) != (seeds @ weights).argmax(1)).all()


@pytest.mark.slow
def test_outputs_may_be_text_or_change_their_shape_and_type():
    spelled = on_host(lambda x: f"{x[0]:.0%}")
    (found,) = run(spelled, objectives.violates(lambda x, y: y != "-100%")).findings
    assert found.input[0] < -0.99
    large = on_host(lambda x: x[x > 0.9])
    (found,) = run(large, objectives.violates(lambda x, y: len(y) < 2)).findings
    assert (found.input > 0.9).sum() == 2
    mixed = on_host(lambda x: max(0, float(x[0]) / 2))
    assert run(mixed, objectives.violates(lambda x, y: y < 0.4)).findings[0].input[0] >= 0.8


@pytest.mark.slow
def test_a_new_output_leads_on_to_a_crash():
    def gates(x):
        return 1 / (3 - next((n for n in range(3) if x[n] != (17, 5, 11)[n]), 3))

    options = {"domain": domains.box(0, 31), "max_executions": 5000}  # Of 32,768 inputs.
    result = run(on_host(gates), objectives.crashes(), np.zeros((1, 3), np.int32), **options)
    assert result.findings[0].input.tolist() == [17, 5, 11]


def shaken(mutation):
    noise = jax.random.normal(mutation.key, mutation.code.floats.shape)
    return mutation.code._replace(floats=mutation.code.floats + noise)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [strategies.uniform(), strategies.guided(mutators=[shaken])])
def test_other_strategies_and_own_mutators(strategy):
    assert run(on_host(two_faults), objectives.crashes(), strategy=strategy).findings


@pytest.mark.slow
def test_sizes_vary():
    domain = domains.arrays((domains.size(0, 1),), BOX)
    result = run(on_host(lambda x: x.max()), objectives.crashes(), None, domain=domain)
    assert result.findings[0].input.shape == (0,)


@pytest.mark.slow
def test_a_resumed_search_ends_as_an_unbroken_one(tmp_path):
    given = on_host(distance), objectives.violates(is_far)
    run(*given, max_executions=30, save_to=tmp_path / "run")
    (resumed,), (whole,) = run(*given, resume=tmp_path / "run").findings, run(*given).findings
    assert resumed.execution == whole.execution and (resumed.input == whole.input).all()


@pytest.mark.parametrize(
    "use",
    [
        lambda fn: run(fn, objectives.non_finite_grad()),
        lambda fn: run(fn, objectives.rows_mix()),
        lambda fn: run(fn, None, params=SEEDS, params_domain=BOX),
        lambda fn: run(references.in_dtype(fn, "float16"), None),
        lambda fn: jfuzz.explain(fn, SEEDS[0], objective=objectives.wrong_gradient()),
        lambda fn: jfuzz.verify(fn, SEEDS, domain=BOX, objective=objectives.violates(is_far)),
        lambda fn: jfuzz.worst_error(fn, SEEDS),
        lambda fn: jfuzz.coverage.measure(fn, SEEDS),
        jfuzz.Fuzzer,
    ],
)
def test_what_needs_a_trace_is_refused_before_any_call(use):
    with pytest.raises(InputError, match=r"on_host\(<lambda>\) is never traced"):
        use(on_host(lambda *_: pytest.fail("It was called.")))


@pytest.mark.parametrize(
    "use, advice",
    [
        (lambda: on_host(3), "needs a function"),
        (lambda: on_host(len, workers=-1), "workers must be"),
        (lambda: on_host(len, timeout=1), "workers=1"),
        (lambda: on_host(len, workers=1, timeout=0), "positive number"),
        (lambda: run(clipped, objectives.crashes()), "jfuzz.on_host"),
        (lambda: run(lambda x: float(x[0]), None), "jfuzz.on_host"),
        (lambda: run(on_host(two_faults), None), "objectives.crashes"),
        (lambda: run(on_host(lambda x: x[9]), None), "raises IndexError"),
        (lambda: run(on_host(lambda a, b: a), None), "make the example a tuple"),
        (lambda: run(on_host(np.sum), None, batched=True), "one row per input"),
        (lambda: run(on_host(np.exp), None, strategy=strategies.deephunter()), "never traced"),
    ],
)
def test_bad_input_gets_advice(use, advice):
    with pytest.raises(InputError, match=advice):
        use()
