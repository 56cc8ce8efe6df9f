"""https://github.com/pyro-ppl/pyro/issues/1706 (calls NumPyro, whose 0.22 has the same formula)

With millions of trials the log-factorials are near 1e8 and cancel, so a float32 log-probability
is off by whole units, and a sampler mixes slowly.
Right answer: the sum of gammaln terms in log_prob. Use the saddle-point form, or float64.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import scipy.special
import scipy.stats

import jfuzz
from jfuzz import domains, objectives
from jfuzz.references import in_dtype

TOLERANCE = {"atol": 0.1, "rtol": 1e-3}


def fn(x):
    return dist.Binomial(x["yes"] + x["no"], logits=x["logit"]).log_prob(x["yes"])


def rest(n):
    """log(n!) - n log(n) + n"""
    m = jnp.maximum(n, 1)
    return jnp.where(n > 0, 0.5 * jnp.log(2 * jnp.pi * m) + 1 / (12 * m), 0)


def deviance(count, mean):
    gap = count - mean
    close = jnp.abs(gap) < mean / 2
    log = jnp.where(close, jnp.log1p(gap / mean), jnp.log(jnp.maximum(count, 1) / mean))
    return count * log - gap


def fixed(x):
    yes, no = jnp.float32(x["yes"]), jnp.float32(x["no"])
    n, p, q = yes + no, jax.nn.sigmoid(x["logit"]), jax.nn.sigmoid(-x["logit"])
    return rest(n) - rest(yes) - rest(no) - deviance(yes, n * p) - deviance(no, n * q)


seeds = {
    "yes": np.int32([3, 10, 45, 120]),
    "no": np.int32([17, 40, 55, 30]),
    "logit": np.float32([-1.5, -1, 0, 1.2]),
}


def fails(x, f=fn):
    p = scipy.special.expit(float(x["logit"]))
    exact = scipy.stats.binom.logpmf(int(x["yes"]), int(x["yes"]) + int(x["no"]), p)
    return not np.isclose(jax.jit(f)(x), exact, **TOLERANCE)


def search(f, **budget):
    counts = domains.box(1, 5_000_000)
    domain = {"yes": counts, "no": counts, "logit": domains.box(-10, 10)}
    objective = objectives.differs_from(in_dtype(f, "float64"), **TOLERANCE)
    return jfuzz.run(f, seeds, objective=objective, domain=domain, **budget)


LINE = "log_prob"
