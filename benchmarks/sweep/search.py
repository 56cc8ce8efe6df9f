"""One `jfuzz.run` on one function, and what JAX computes at each input that it returns."""

import functools
import logging
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jfuzz
from benchmarks.sweep import exact
from benchmarks.sweep.entries import ATOL
from jfuzz import domains, objectives, references, strategies

SEEDS = 8
FORMULA_SHARE = 10  # mpmath is slow, so a search that calls it gets this many times fewer inputs.


def search(entry, key, executions):
    """A record of plain data."""
    fn, rng = entry.function(), np.random.default_rng(key)
    start = time.process_time()
    seeds = {name: span.draw(rng, SEEDS, entry.dtype) for name, span in entry.ranges.items()}
    jacobian = _jacobian(entry, row(seeds, 0)) if entry.gradients else None
    gross = {"atol": ATOL, "rtol": entry.rtol}
    wanted = [objectives.non_finite(), objectives.differs_from(_reference(entry), **gross)]
    if jacobian:
        wanted += [objectives.non_finite_grad(), objectives.wrong_gradient(**gross)]
    with warnings.catch_warnings(action="ignore", category=jfuzz.HealthWarning):
        result = jfuzz.run(
            fn,
            seeds,
            objective=wanted,
            domain=_domain(entry, seeds),
            strategy=strategies.guided(coverage=None),  # Compiling is nearly all of the cost.
            key=key,
            max_executions=executions // FORMULA_SHARE if entry.by_formula else executions,
            max_seconds=10,
            batch_size=256,
            progress=False,
        )

    compiled = jax.jit(lambda x: flat(fn(x)))

    def observed(objective, x):
        return {
            "objective": objective,
            "input": {name: np.asarray(value).tolist() for name, value in x.items()},
            "value": _or_nan(compiled, x),
            "jacobian": _or_nan(jacobian, x) if jacobian else None,
        }

    failures = jax.device_get(result.failures.inputs)
    return {
        "differentiated": jacobian is not None,
        "executions": result.executions,
        "findings": [observed(f.objective, jax.device_get(f.input)) for f in result.findings],
        # There is one finding for each line of code, so a singularity there can hide a fault.
        "failures": [observed(None, row(failures, n)) for n in range(len(result.failures[1]))],
        "cpu_seconds": time.process_time() - start,
    }


def row(stacked, n):
    return {name: values[n] for name, values in stacked.items()}


def flat(output):
    return jnp.concatenate([jnp.ravel(y) for y in jax.tree.leaves(output)])


def _or_nan(fn, x):
    logging.disable(logging.ERROR)  # JAX logs a page of traceback for each error in a callback.
    try:
        return fn(x).tolist()
    except (jax.errors.JaxRuntimeError, ValueError):  # A solver gave up.
        return [np.nan]
    finally:
        logging.disable(logging.NOTSET)


def _domain(entry, seeds):
    size = functools.cache(lambda n: domains.size(n[0], n[-1]) if isinstance(n, range) else n)

    def leaf(name, span):
        values = domains.box(span.low, span.high)
        if not any(isinstance(n, range) for n in span.shape):
            return values
        return domains.arrays(tuple(map(size, span.shape)), values, dtype=seeds[name].dtype)

    return {name: leaf(name, span) for name, span in entry.ranges.items()}


def _reference(entry):
    fn = entry.function()

    def in_mpmath(x):
        output = jax.eval_shape(fn, x)

        def on_host(x):
            at = exact.point(entry, {name: np.asarray(value).tolist() for name, value in x.items()})
            return np.resize(exact.value(entry, at).astype(output.dtype), output.shape)

        return jax.pure_callback(
            on_host, output, jax.lax.stop_gradient(x), vmap_method="sequential"
        )

    def widened(x):  # Before tracing, because a traced constant is already rounded to the dtype.
        return fn({k: v if entry.ranges[k].whole else v.astype("float32") for k, v in x.items()})

    return in_mpmath if entry.by_formula else references.in_dtype(widened, "float64")


def _jacobian(entry, example):
    """A function for [outputs, float elements], or None if JAX has no reverse mode for this."""
    fn, floats = entry.function(), [name for name, span in entry.ranges.items() if not span.whole]

    @jax.jit
    def jacobian(x):
        of_floats = lambda *values: flat(fn(x | dict(zip(floats, values))))
        parts = jax.jacrev(of_floats, range(len(floats)))(*(x[name] for name in floats))
        return jnp.hstack([part.reshape(len(part), -1) for part in parts])

    try:
        jacobian.trace(example)
    except (ValueError, NotImplementedError):
        return None
    return jacobian
