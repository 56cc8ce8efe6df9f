"""The sweep's exact values agree with SciPy, and its triage tells faults from the rest."""

import numpy as np
import pytest
import scipy

pytest.importorskip("mpmath")

from benchmarks.sweep import exact, recheck, triage  # noqa: E402
from benchmarks.sweep.catalogue import ENTRIES, PARTS  # noqa: E402

NAMED = {entry.name: entry for entry in ENTRIES}


def test_every_function_has_an_exact_value_and_scipy_agrees():
    assert len(NAMED) == len(ENTRIES) >= 150
    compared = 0
    for entry in ENTRIES:
        rng = np.random.default_rng(1)  # Its masks all keep some element.
        given = {name: span.draw(rng, 1)[0].tolist() for name, span in entry.ranges.items()}
        value = exact.value(entry, exact.point(entry, given)).astype(float)
        assert np.isfinite(value).all(), entry.name
        if entry not in PARTS["functions"]:
            continue
        names = {"jnp": np, "special": scipy.special, "stats": scipy.stats, "linalg": scipy.linalg}
        try:
            theirs = eval(entry.call, names | {name: np.array(x) for name, x in given.items()})
        except (NameError, AttributeError):  # Only JAX has this function.
            continue
        np.testing.assert_allclose(value, np.ravel(theirs), rtol=1e-6, err_msg=entry.name)
        compared += 1
    assert compared > 90


@pytest.mark.parametrize(
    ("name", "given", "objective", "value", "slopes", "label"),
    [
        ("jnp.sqrt", {"x": 0.0}, "non_finite_grad", 0, [np.inf], triage.SINGULAR),
        ("jax.nn.relu", {"x": 0.0}, "non_finite_grad", 0, [np.nan], triage.SINGULAR),
        ("jnp.sqrt", {"x": 4.0}, "non_finite_grad", 2, [np.nan], triage.FAULT),
        ("jnp.sqrt", {"x": 4.0}, "wrong_gradient", 2, [0.3], triage.FAULT),
        ("jnp.sqrt", {"x": 4.0}, "wrong_gradient", 2, [0.25], triage.FALSE_ALARM),
        ("jnp.sqrt", {"x": 1e-40}, "non_finite_grad", 0, [np.inf], triage.SUBNORMAL),
        ("jnp.sqrt", {"x": 4.0}, "differs_from", 2.1, [0.25], triage.FAULT),
        ("jnp.sinh", {"x": 89.5}, "non_finite", np.inf, [np.inf], triage.SINGULAR),
        ("jnp.sin", {"x": 1e7}, "differs_from", 0.1, [0], triage.ILL_CONDITIONED),
        ("optax.ema.float32", {"g": [2.0, 2.0]}, "differs_from", 2.05, [], triage.FAULT),
        ("optax.ema.bfloat16", {"g": [2.0, 2.0]}, "differs_from", 2.05, [], triage.FALSE_ALARM),
        ("optax.projection_simplex", {"x": [1.0, 2, 3]}, "non_finite", np.nan, [], triage.FAULT),
    ],
)
def test_triage(name, given, objective, value, slopes, label):
    observed = {"objective": objective, "input": given, "value": [value], "jacobian": [slopes]}
    assert triage.judge(NAMED[name], observed).label == label


@pytest.mark.parametrize(
    ("gives", "right", "verdict"),
    [
        ("print(two)  # gives 2", "print(1 / 3)  # right: 0.3333", recheck.STANDS),
        ("print(two / 0)  # gives ZeroDivisionError", "print(1)  # right: 1", recheck.STANDS),
        ("print(two)  # gives nan", "print(1)  # right: 1", recheck.CHANGED),
        ("print(two)  # gives ZeroDivisionError", "print(1)  # right: 1", recheck.CHANGED),
        ("print(mistyped)  # gives ZeroDivisionError", "print(1)  # right: 1", recheck.CHANGED),
        ("print(two)  # gives 2", "print(1e-30)  # right: 0", recheck.BAD_REFERENCE),
    ],
)
def test_recheck(gives, right, verdict):
    page = f"## Optax\n```py\ntwo = 2\n```\n### A fault\n```py\n{gives}\n{right}\n```\n"
    assert [row[:3] for row in recheck.recheck(page, ["optax"])] == [("Optax", "A fault", verdict)]
