"""One `jfuzz.run` on one function, and what JAX computes at each input that it returns."""

import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jfuzz
from jfuzz import domains, objectives, references, strategies

# An error is gross if it is above both: some 80,000 units in the last place of a float32.
ATOL, RTOL = 1e-3, 1e-2
SEEDS = 8


def search(entry, key, executions):
    """A record of plain data."""
    start, fn, rng = time.process_time(), entry.function(), np.random.default_rng(key)
    seeds = {name: span.draw(rng, SEEDS) for name, span in entry.ranges.items()}
    jacobian = _jacobian(entry, row(seeds, 0))
    in_float64 = references.in_dtype(fn, "float64")
    wanted = [objectives.non_finite(), objectives.differs_from(in_float64, atol=ATOL, rtol=RTOL)]
    if jacobian:
        wanted += [objectives.non_finite_grad(), objectives.wrong_gradient(atol=ATOL, rtol=RTOL)]
    with warnings.catch_warnings(action="ignore", category=jfuzz.HealthWarning):
        result = jfuzz.run(
            fn,
            seeds,
            objective=wanted,
            domain={name: domains.box(span.low, span.high) for name, span in entry.ranges.items()},
            strategy=strategies.guided(coverage=None),  # Compiling is nearly all of the cost.
            key=key,
            max_executions=executions,
            max_seconds=10,
            batch_size=256,
            progress=False,
        )

    compiled = jax.jit(lambda x: flat(fn(x)))

    def observed(objective, x):
        return {
            "objective": objective,
            "input": {name: np.asarray(value).tolist() for name, value in x.items()},
            "value": compiled(x).tolist(),
            "jacobian": jacobian(x).tolist() if jacobian else None,
        }

    failures = jax.device_get(result.failures.inputs)
    return {
        "call": entry.call,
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
