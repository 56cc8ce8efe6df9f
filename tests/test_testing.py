import handmade
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jfuzz
from jfuzz import domains
from jfuzz.objectives import non_finite, non_finite_grad, violates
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
    options = dict(strategy=jfuzz.strategies.uniform(), objective=violates(lambda x, y: y + 2))
    result = assert_no_findings(jnp.tanh, SEEDS, **options)
    assert (result.findings, result.stop_reason) == ([], "max_executions")
    assert 90_000 < result.executions < 110_000


def test_an_interrupted_search_does_not_pass(monkeypatch):
    cut_short = handmade.result(stop_reason="interrupted")
    monkeypatch.setattr(jfuzz.testing, "run_campaign", lambda *args, **options: cut_short)
    with pytest.raises(KeyboardInterrupt):
        assert_no_findings(jnp.tanh, SEEDS)


@pytest.mark.parametrize(
    "status, fn, options",
    [
        ("proved", jnp.tanh, {}),
        ("proved", jnp.tanh, {"objective": [non_finite(), non_finite_grad()]}),
        ("passed", jnp.tanh, {"max_executions": 256}),
        ("passed", jnp.tanh, {"objective": [non_finite(), violates(lambda x, y: y + 2)]}),
        ("passed", lambda x: 1 / (1 + jnp.exp(50 * x)), {}),  # An overflow could be hidden.
        ("passed", lambda x: lax.while_loop(lambda v: v > 1, lambda v: v / 2, x[0]), {}),
    ],
)
def test_a_proof_stands_in_only_for_the_usual_budget_and_all_that_was_asked(
    status, fn, options, monkeypatch
):
    monkeypatch.setattr(jfuzz.testing, "_EXECUTIONS", 256)
    result = assert_no_findings(fn, SEEDS, strategy=jfuzz.strategies.uniform(), **options)
    assert (result.status, result.proved_in) == (status, "float32" if status == "proved" else "")
    assert result.executions >= 256


def test_a_proof_is_saved_and_covers_every_shape_or_none(tmp_path):
    def status(high, **options):
        domain = domains.arrays((domains.size(1, high),), domains.box(0, 1))
        return jfuzz.run(lambda x: jnp.exp(30 * x.sum()), domain=domain, **options).status

    assert status(1, save_to=tmp_path) == jfuzz.load(tmp_path).status == "proved"
    assert (status(2), status(3, max_findings=1)) == ("proved", "failed")


def test_the_search_behind_a_proof_has_the_last_word():
    @jax.custom_batching.custom_vmap
    def shaky(x):
        return x

    shaky.def_vmap(lambda size, batched, x: (jnp.where(x > 1.9, jnp.nan, x), True))
    with pytest.raises(AssertionError, match="vmap"):
        assert_no_findings(shaky, SEEDS * 0.9, domain=domains.box(0, 2), max_findings=1)
