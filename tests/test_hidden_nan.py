import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jfuzz
from jfuzz import domains, objectives

slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)


def draining(tank):
    """Counts the steps until the level is low. A long step takes it below 0."""

    def step(state):
        level, count = state
        trial = level - tank[0] * jnp.sqrt(level)
        return level - tank[0] * jnp.sqrt(trial) / 2, count + 1

    return lax.while_loop(lambda state: state[0] > 1, step, (tank[1], 0))[1] * 0.5


SEEDS, DOMAIN = np.float32([[0.5, 4]]), domains.box(np.float32([0.2, 2]), np.float32([1.5, 9]))


def ends_with_nan(tank):
    rate, level = map(float, tank)
    while level > 1:
        if (trial := level - rate * level**0.5) < 0:
            return True
        level -= rate * trial**0.5 / 2
    return False


def test_a_nan_that_ends_a_loop_is_traced_to_its_source():
    objective = objectives.hidden_nan()
    result = jfuzz.run(draining, SEEDS, objective=objective, domain=DOMAIN, max_findings=1)
    (finding,) = result.findings
    assert ends_with_nan(finding.input) and np.isfinite(finding.output)
    assert finding.site.primitive == "sqrt" and "sqrt(trial)" in finding.site.source
    assert "whether the loop goes on" in str(result)
    exec(finding.as_test(), exported := {})
    with pytest.raises(AssertionError, match="hidden_nan: sqrt"):
        exported["test_draining_hidden_nan"]()


@pytest.mark.slow
def test_under_another_objective_it_is_a_warning():
    with pytest.warns(jfuzz.HealthWarning, match="hidden_nan: .* sqrt at"):
        assert not jfuzz.run(draining, SEEDS, domain=DOMAIN, max_executions=1024).findings


def explained(fn):
    return jfuzz.explain(fn, np.float32([2, -1, 3]), objective=objectives.hidden_nan()).findings


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.argmax(jnp.log(x)),
        slow(lambda x: lax.top_k(jnp.log(x), 2)[1]),
        slow(lambda x: lax.cond(jnp.log(x).sum() > 0, jnp.sin, jnp.cos, x)),
        slow(lambda x: jax.vmap(lambda a: lax.cond(jnp.log(a) > 0, jnp.sin, jnp.cos, a))(x)),
        slow(lambda x: lax.scan(lambda n, a: (n + (jnp.log(a) < 1), None), 0, x)[0]),
    ],
)
def test_each_kind_of_decision(fn):
    assert explained(fn)[0].site.primitive == "log"


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.where(x > 0, jnp.where(jnp.log(x) > 1, 1.0, 2.0), 0),
        lambda x: jnp.nan_to_num(jnp.log(x)),
        slow(lambda x: jnp.nanargmax(jnp.log(x))),
        slow(lambda x: lax.cond(jnp.isnan(jnp.log(x)).any(), jnp.sin, jnp.cos, x)),
        slow(lambda x: jnp.isfinite(jnp.log(x)) & (jnp.log(x) > 0)),
        slow(lambda x: (jnp.argmax(jnp.log(x)), jnp.log(x))),
        jnp.sin,
    ],
)
def test_a_nan_that_is_masked_looked_for_or_returned_is_not_hidden(fn):
    assert not explained(fn)


@pytest.mark.slow
def test_a_masked_nan_gives_no_warning():
    fn = lambda x: jnp.where(x > 0, jnp.where(jnp.log(x) > 1, x, 2.0), 0)
    assert not jfuzz.run(fn, [1.0], domain=domains.box(-3, 3), max_executions=1024).warnings
