import handmade
import jax.numpy as jnp
import pytest

import jfuzz
from jfuzz.testing import assert_no_findings

SEEDS = jnp.array([[1.0, 2.0], [0.0, 1.5]])


def growth(x):
    return jnp.exp(50 * (x[0] - x[1]))


def test_a_finding_fails_with_the_diagnosis():
    with pytest.raises(AssertionError) as failure:
        assert_no_findings(growth, SEEDS, strategy=jfuzz.strategies.uniform(), max_findings=1)
    assert "non_finite: exp at " in str(failure.value)
    assert "return jnp.exp(50 * (x[0] - x[1]))" in str(failure.value)


def test_the_default_budget_reads_no_clock():
    result = assert_no_findings(jnp.tanh, SEEDS, strategy=jfuzz.strategies.uniform())
    assert (result.findings, result.stop_reason) == ([], "max_executions")
    assert 90_000 < result.executions < 110_000


def test_an_interrupted_search_does_not_pass(monkeypatch):
    cut_short = handmade.result(stop_reason="interrupted")
    monkeypatch.setattr(jfuzz.testing, "run_campaign", lambda *args, **options: cut_short)
    with pytest.raises(KeyboardInterrupt):
        assert_no_findings(jnp.tanh, SEEDS)
