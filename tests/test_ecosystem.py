"""Programs of other libraries, each at its defaults. `benchmarks.ecosystem` times them."""

import jax
import numpy as np
import pytest

import jfuzz
from benchmarks import ecosystem

pytestmark = pytest.mark.slow


def first_finding(case):
    fn, seeds, options = case()
    result = jfuzz.run(fn, seeds, max_findings=1, **options)
    stack = result.findings[0].site.stack
    assert not result.warnings and ecosystem.__file__ in [frame.file for frame in stack]
    return fn, result.findings[0]


@pytest.mark.parametrize(
    "case, message",
    [(ecosystem.diffrax_solve, "solver steps"), (ecosystem.optimistix_root, "nonlinear solver")],
)
def test_a_solver_that_gives_up(case, message):
    fn, finding = first_finding(case)
    assert message in str(finding)
    with pytest.raises(Exception, match=message):
        fn(finding.input)


def test_a_gradient_through_the_default_adjoint():
    _, finding = first_finding(ecosystem.diffrax_gradient)
    assert finding.input[1] < 1e-30 and finding.site.primitive == "sqrt" and finding.site.backward


@pytest.mark.parametrize("case", [ecosystem.numpyro_density, ecosystem.keras_model])
def test_a_model_that_is_not_finite(case):
    fn, finding = first_finding(case)
    x = finding.input[None] if case is ecosystem.keras_model else finding.input
    assert not np.isfinite(jax.jit(fn)(x)).all()


def test_an_nnx_train_step_over_fifty_steps():
    fn, finding = first_finding(ecosystem.nnx_training)
    state = ecosystem.nnx_training()[2]["params"]
    losses = [fn.step(state, batch)[1] for batch in finding.input]
    assert finding.site.iteration[0] == len(losses) - 1
    assert np.isfinite(losses[:-1]).all() and not np.isfinite(losses[-1])
