import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jfuzz
from jfuzz import domains, objectives
from jfuzz._findings.examine import Examiner
from jfuzz._frontends.target import Target, arrays_of


def with_rule(fn, slope):
    ruled = jax.custom_vjp(fn)
    ruled.defvjp(lambda x: (fn(x), x), lambda x, g: (g * slope(x),))
    return ruled


def judge(fn, objective, params=None):
    """For an input, its site if it fails, and False if it passes."""
    examiner = Examiner(Target.of(fn, params, False), [objective])

    def verdict(x):
        failure = examiner.confirm(0, arrays_of(params), np.float32(x), np.float32(x))
        return bool(failure) and examiner.locate(failure)

    return verdict


def bisect_root(x):
    def halve(_, ends):
        middle = (ends[0] + ends[1]) / 2
        return jnp.where(middle**2 > x, ends.at[1].set(middle), ends.at[0].set(middle))

    return lax.fori_loop(0, 18, halve, jnp.array([0.0, 4.0]))[0]


def on_host(x):
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.pure_callback(np.sin, like, x, vmap_method="expand_dims")


RIGHT = {
    "kinks": (
        lambda x: (jax.nn.relu(x[0]) - jnp.abs(x[1]), jnp.clip(x, 0, 1), jnp.floor(x) * x, x.max()),
        [[0, 0, 0], [1, 1, 1e-30], [0.9999999, 0, -1e-8]],
    ),
    "median": (jnp.median, [[1, 1, 1], [0, 2, 2]]),
    "rounding": (
        lambda x: ((x * x).mean() - x.mean() ** 2, jnp.sin(x.astype(jnp.bfloat16))),
        [[4000, 4000.001, 4000.002], [1e6, -1e6, 3]],
    ),
    "poles": (lambda x: (jnp.log(x), jnp.cbrt(x), 1 / x), [[1e-7, 1, 1], [1e-5, 0, 3], [3e-4] * 3]),
    "nearer than a step": (lambda x: (jnp.log(x[0]), abs(x[1]) ** 0.3), [[1e-30, 1], [1, 3e-10]]),
    "bisection": (with_rule(bisect_root, lambda x: 0.5 / jnp.sqrt(x)), [0.3, 2.0, 9.0]),
    "callback": (with_rule(on_host, jnp.cos), [[0, 1, 1.5707964], [100, -3, 1e-9]]),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_gradient_raises_no_alarm(name):
    fn, points = RIGHT[name]
    assert not any(v is not False for v in map(judge(fn, objectives.wrong_gradient()), points))


def test_each_cause_of_a_wrong_gradient_is_named():
    clamped = with_rule(jnp.log, lambda x: 1 / jnp.maximum(x, 1e-3))

    def fn(x):
        rows = lax.scan(lambda _, a: (None, clamped(a)), None, x[:2])[1]
        return rows, jnp.where(x[2] == 0, 0, jnp.expm1(x[2]))

    verdict = judge(fn, objectives.wrong_gradient())
    assert verdict([1, 2, 3]) is False
    in_loop = verdict([1, 5e-4, 3])
    assert in_loop.iteration == (1,) and "slope of 1000, but it is 2000" in in_loop.chain[0].result
    assert verdict([1, 2, 0]).primitive == "eq"
    assert "on_host" in judge(with_rule(on_host, jnp.abs), objectives.wrong_gradient())(2).remedy


@pytest.mark.slow
def test_weights_are_checked_too():
    def fn(w, x):
        return x @ lax.stop_gradient(w)

    weights, x = np.ones((3, 40), np.float32), [1, 2, 3]
    assert judge(fn, objectives.wrong_gradient(), weights)(x).primitive == "stop_gradient"
    assert judge(fn, objectives.wrong_gradient(wrt="input"), weights)(x) is False


def huber(r):
    return jnp.where(jnp.abs(r) < 5, r * r / 2, 5 * jnp.abs(r) - 12.5)


@pytest.mark.slow
def test_a_rule_that_is_wrong_in_one_branch_is_found_saved_and_replayed(tmp_path):
    wrong = with_rule(huber, lambda r: jnp.minimum(r, 5))
    options = dict(objective=objectives.wrong_gradient(), domain=domains.box(-1, 1))
    options |= dict(max_findings=1, max_executions=20_000)
    seeds = np.float32(np.random.default_rng(0).uniform(-0.3, 0.3, (4, 16)))
    result = jfuzz.run(lambda x: wrong(0.4 * x.sum()), seeds, save_to=tmp_path / "run", **options)
    (finding,) = result.findings
    assert -5.6 < 0.4 * finding.input.sum() < -5
    assert "the rule of huber(-5" in str(jfuzz.load(tmp_path / "run"))
    assert jfuzz.replay(lambda x: wrong(0.4 * x.sum()), tmp_path / "run").findings
    assert not jfuzz.replay(lambda x: huber(0.4 * x.sum()), tmp_path / "run").findings
    with pytest.raises(jfuzz.InputError, match="jfuzz.replay"):
        finding.as_test()


def clipped_loss(w, x):
    return -jnp.log(jax.nn.sigmoid(x @ w) + 1e-8)


def weights():
    return np.full(16, 0.8, np.float32)


def test_a_high_loss_without_a_gradient_is_found():
    objective = objectives.vanishing_gradient(min_loss=5, max_norm=1e-4)
    seeds = np.float32(np.random.default_rng(0).normal(size=(4, 16)))
    options = dict(params=weights(), domain=domains.box(-4, 4), max_findings=1)
    (finding,) = jfuzz.run(clipped_loss, seeds, objective=objective, **options).findings
    loss, gradient = jax.value_and_grad(clipped_loss)(weights(), finding.input)
    assert loss > 5 and np.linalg.norm(gradient) <= 1e-4
    assert finding.site.primitive == "logistic" and "the loss is 18.4" in str(finding)
    names = {}
    exec(finding.as_test(params=f"{__name__}:weights()"), names)
    with pytest.raises(AssertionError):
        names["test_clipped_loss_vanishing_gradient"]()

    stable = judge(lambda w, x: -jax.nn.log_sigmoid(x @ w), objective, weights())
    assert stable(finding.input) is False and stable(-finding.input) is False


def test_bad_input():
    ones = np.ones((2, 3), np.float32)
    with pytest.raises(jfuzz.InputError, match="no float leaf"):
        jfuzz.run(jnp.sin, ones, objective=objectives.wrong_gradient(wrt="params"))
    with pytest.raises(jfuzz.InputError, match="no float output"):
        jfuzz.run(jnp.argmax, ones, objective=objectives.wrong_gradient())
    with pytest.raises(jfuzz.InputError, match="that jax.grad accepts"):
        jfuzz.run(on_host, ones, objective=objectives.vanishing_gradient())
    with pytest.raises(jfuzz.InputError, match="max_norm must be"):
        objectives.vanishing_gradient(max_norm=-1)
