import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import jfuzz
from jfuzz import domains, objectives

pytestmark = pytest.mark.filterwarnings("ignore::jfuzz.HealthWarning")
slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)
SEEDS, UNIT = np.full((2, 3), 0.5, np.float32), domains.box(0, 1)


def checked(x):
    assert (np.sum(x, -1) < 2.9).all(), "too large"
    return x


def refuse(total):
    raise ValueError(f"too large: {total}")


def error_if(x, limit=2.9):
    """As Equinox's is built."""
    raising = lambda: jax.pure_callback(refuse, jax.ShapeDtypeStruct(x.shape, x.dtype), x.sum())
    return lax.cond(x.sum() >= limit, raising, lambda: x)


@pytest.mark.parametrize(
    "fn",
    [
        error_if,
        slow(lambda x: jax.pure_callback(checked, x, x, vmap_method="expand_dims")),
        slow(lambda x: io_callback(checked, x, x, ordered=True)),
        slow(lambda x: (jax.debug.callback(checked, x), x)[1]),
    ],
)
def test_a_callback_that_raises_is_one_finding_and_the_search_goes_on(fn, caplog):
    both = [objectives.non_finite(), objectives.violates(lambda x, y: y[0] > 0.01)]
    result = jfuzz.run(fn, SEEDS, objective=both, domain=UNIT, max_executions=512)
    raised, low = sorted(result.findings, key=lambda finding: finding.objective)
    assert raised.input.sum() >= 2.9 - 1e-6 and raised.output is None and low.input[0] <= 0.01
    assert "too large" in str(raised) and raised.site.file == __file__
    assert not result.unconfirmed and not caplog.records
    jax.effects_barrier()


@pytest.mark.slow
def test_an_easier_failure_does_not_hide_the_error():
    flips = objectives.label_changes()
    result = jfuzz.run(error_if, SEEDS, objective=flips, domain=UNIT, max_executions=1024)
    assert sorted(finding.output is None for finding in result.findings) == [False, True]


def test_a_callback_that_only_logs_is_not_called_for_each_input():
    logged = []
    fn = lambda x: (jax.debug.callback(logged.append, x), 2 * x)[1]
    assert not jfuzz.run(fn, SEEDS, domain=UNIT, max_executions=512).findings
    assert len(logged) < 10


def test_the_iteration_is_named_and_no_loop_runs_after_the_error():
    def fn(x):
        grown = lax.scan(lambda h, _: (error_if(h + x, 4), None), x, length=5)[0]
        return lax.while_loop(lambda h: h.sum() >= 4, lambda h: h, grown)

    assert jfuzz.explain(fn, SEEDS[0]).findings[0].site.iteration == (1,)


@pytest.mark.slow
def test_a_seed_that_raises_is_saved_replayed_and_exported(tmp_path, monkeypatch):
    seeds, objective = np.float32([[1, 1, 1], [0, 0, 1]]), objectives.output_changes(atol=5)
    options = {"objective": objective, "domain": UNIT, "max_executions": 256}
    result = jfuzz.run(error_if, seeds, save_to=tmp_path / "run", **options)
    assert result.failed_at_start.tolist() == [True, False]
    assert "too large" in str(jfuzz.replay(error_if, tmp_path / "run"))
    assert not jfuzz.replay(lambda x: x, tmp_path / "run").findings
    exported = {}
    exec(jfuzz.load(tmp_path / "run").findings[0].as_test(), exported)
    with pytest.raises(Exception, match="too large"):
        exported["test_error_if_output_changes"]()


@pytest.mark.slow
@pytest.mark.parametrize(
    "objective", [objectives.non_finite(), objectives.violates(lambda x, y: y > -1)]
)
def test_verify_never_proves_what_raises(objective):
    def narrow(x):
        return error_if(1 - 1e3 * jnp.abs(x - 0.3)[:1], 0.5) * 0

    verdict = lambda fn, domain: jfuzz.verify(fn, SEEDS[:1], objective=objective, domain=domain)
    assert verdict(narrow, UNIT).status == "refuted"
    assert verdict(error_if, domains.box(0, 0.9)).status != "refuted"
