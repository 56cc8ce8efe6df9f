"""The searches whose files, saved by each release, are in tests/data/released."""

import jax.numpy as jnp
import numpy as np

import jfuzz
from jfuzz import domains, strategies

SEEDS = {"x": np.float32([[0, 0, 0], [0.1, 0, 0.2], [0, -0.3, 0]]), "n": np.int32([1, 2, 3])}
DOMAIN = {"x": domains.ball(1.0), "n": domains.box(0, 9)}
LIMIT = np.float32(2)
STRATEGIES = {
    "guided": strategies.guided(corpus_size=16),
    "tensorfuzz": strategies.tensorfuzz(corpus_size=16),
}


def model(limit, example):
    return jnp.log(limit - example["x"].sum()) + jnp.sqrt(example["n"] + example["x"][0] + 0.95)


def fuzzer(name):
    return jfuzz.Fuzzer(model, domain=DOMAIN, strategy=STRATEGIES[name], batch_size=16)


def run(name, **options):
    given = dict(params=LIMIT, domain=DOMAIN, strategy=STRATEGIES[name], batch_size=16)
    return jfuzz.run(model, SEEDS, **given, **options)


FUZZED = """
import jax.numpy as jnp
from jfuzz import domains, testing

@testing.fuzz({"x": domains.arrays((2,), domains.box(-1, 1)), "n": domains.box(1, 2)})
def test_log(x, n, floor):
    return n * jnp.log(jnp.maximum(jnp.abs(x[0] - 0.25) - 1e-4, floor))
"""
CURRENT_TEST = "test_suite.py::test_log[0] (call)"


def fuzzed():
    """It remembers its failure in the working directory, under the name in PYTEST_CURRENT_TEST."""
    exec(compile(FUZZED, "test_suite.py", "exec"), names := {})
    return names["test_log"]
