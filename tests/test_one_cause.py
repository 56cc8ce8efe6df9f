"""A report has one entry for each cause, under a title that names the line which does the work."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jfuzz
from jfuzz import objectives

ZEROS = np.zeros(2, np.float32)


def logged(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


class Timed:
    def __init__(self, fn):
        self.fn = fn

    def __call__(self, *args, **kwargs):
        return self.fn(*args, **kwargs)


@pytest.mark.parametrize("wrap", [logged, Timed, jax.jit, lambda fn: logged(jax.checkpoint(fn))])
def test_no_title_names_a_wrapper(wrap):
    (finding,) = jfuzz.explain(wrap(optax.losses.cosine_similarity), (ZEROS, ZEROS)).findings[:1]
    assert "optax" in finding.site.file and " / " in finding.site.source


def test_a_function_that_unpacks_its_arguments_is_no_wrapper():
    def ratio(*pair):
        return jnp.divide(*pair)

    (finding,) = jfuzz.explain(logged(ratio), (ZEROS, ZEROS)).findings[:1]
    assert finding.site.source == "return jnp.divide(*pair)"


@pytest.mark.filterwarnings("ignore::jfuzz.HealthWarning")
def test_a_line_is_shown_once_in_every_report():
    def unit(x):
        return x / x.sum()

    checks = [objectives.non_finite_grad(), objectives.non_finite()]
    result = jfuzz.run(unit, np.float32([[1, 0], [0, 0]]), objective=checks, max_executions=64)
    assert {finding.objective for finding in result.findings} == {"non_finite", "non_finite_grad"}
    for report in str(result), result._repr_html_(), result.to_html():
        assert report.count("return x / x.sum()") == 1 and "1. non_finite: div" in report
        assert "The same line fails non_finite_grad" in report
