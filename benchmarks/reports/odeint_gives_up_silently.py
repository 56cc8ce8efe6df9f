"""https://github.com/jax-ml/jax/pull/40510 (calls JAX, whose 0.10 has the fault)

A trial step of odeint takes a tank's level below 0, where the outflow is NaN. The step size becomes
NaN, the loop ends, and the remaining outputs are extrapolated: finite and wrong.
Right answer: the sqrt's NaN reaches the step size. Reject such a step, or clamp the level.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.ode import odeint
from scipy.integrate import solve_ivp

import jfuzz
from jfuzz import domains, objectives

TIMES = np.linspace(0, 10, 6, dtype=np.float32)


def levels(x, root):
    def slope(level, t):
        return x["inflow"] - x["valve"] * root(level)

    return odeint(slope, x["start"], TIMES, rtol=1e-5, atol=1e-5)


def fn(x):
    return levels(x, jnp.sqrt)


def fixed(x):
    return levels(x, lambda level: jnp.sqrt(jnp.maximum(level, 0)))


rng = np.random.default_rng(0)
seeds = {name: np.float32(rng.uniform(0.5, 1.5, 8)) for name in ("start", "inflow", "valve")}


def fails(x, f=fn):
    start, inflow, valve = (float(x[name]) for name in ("start", "inflow", "valve"))
    slope = lambda t, y: inflow - valve * np.sqrt(np.maximum(y, 0))
    exact = solve_ivp(slope, (0, 10), [start], "LSODA", TIMES, rtol=1e-9, atol=1e-11).y[0]
    return not np.allclose(jax.jit(f)(x), exact, rtol=1e-2, atol=1e-2)


def search(f, **budget):
    domain = {
        "start": domains.box(0.1, 5),
        "inflow": domains.box(0.05, 2),
        "valve": domains.box(0.1, 2),
    }
    return jfuzz.run(f, seeds, objective=objectives.hidden_nan(), domain=domain, **budget)


LINE = "root(level)"
