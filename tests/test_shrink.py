"""Shrinking gives back every element that doesn't matter, and keeps the fault."""

import jax.numpy as jnp
import numpy as np
import pytest

import jfuzz
from jfuzz import domains, strategies


def changed(finding):
    return np.flatnonzero(np.asarray(finding.input) != np.asarray(finding.seed)).tolist()


def three_faults(x):
    return jnp.stack([jnp.sqrt(x[0] + 0.5), jnp.exp(4.6 * x[10:30].sum()), 1 / (x[40] - x[41])])


@pytest.mark.parametrize("key", [0, 1, 2])
def test_each_of_three_faults_keeps_only_its_own_elements(key):
    seeds = np.float32(np.random.default_rng(0).uniform(-0.3, 0.3, (8, 64)))
    result = jfuzz.run(three_faults, seeds, domain=domains.box(-1, 1), key=key, max_findings=3)
    kept = {finding.site.primitive: changed(finding) for finding in result.findings}
    assert kept["sqrt"] == [0] and {*kept["div"]} <= {40, 41}
    assert {*kept["exp"]} <= {*range(10, 30)}


def test_many_scattered_elements_are_told_from_the_others():
    needed = np.sort(np.random.default_rng(0).choice(1200, 300, replace=False))

    def fn(x):
        return jnp.log(0.05 - x[needed].min())

    def anywhere_positive(mutation):
        return mutation.code._replace(floats=jnp.linspace(0.1, 1, 1200))

    strategy = strategies.uniform(mutators=[anywhere_positive])
    options = dict(domain=domains.box(-1, 1), strategy=strategy, max_findings=1, batch_size=64)
    (finding,) = jfuzz.run(fn, np.zeros((1, 1200)), **options).findings
    assert finding.changed_before_shrinking == 1200 and changed(finding) == needed.tolist()
