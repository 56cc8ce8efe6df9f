"""Seconds to a first finding in small programs of other libraries, each at its defaults.

Each runs in a new process with no compilation cache, and its imports are not timed. The last row
is a test that fails again on the input that it remembered.
"""

import contextlib
import os
import pathlib
import subprocess
import sys
import tempfile
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jfuzz
from benchmarks import common
from jfuzz import domains, objectives

os.environ.setdefault("KERAS_BACKEND", "jax")


def solve(rates, slope):
    import diffrax

    control, term = diffrax.PIDController(1e-4, 1e-6), diffrax.ODETerm(slope)
    start, solver = jnp.float32(1), diffrax.Tsit5()
    return diffrax.diffeqsolve(
        term, solver, 0, 1, 0.05, start, rates, stepsize_controller=control
    ).ys


def diffrax_solve():
    """The solution blows up before t = 1, and the solver runs out of steps."""
    fn = lambda rates: solve(rates, lambda t, y, p: p[0] * y**2 - p[1] * y)
    return fn, np.float32([[0.2, 0.3], [0.4, 0.1]]), {"domain": domains.box(0, 3)}


def diffrax_gradient():
    """The solution is fine, but the slope of a square root is infinite at 0."""
    fn = lambda rates: solve(rates, lambda t, y, p: p[0] - jnp.sqrt(p[1]) * y)
    options = {"domain": domains.box(0, 3), "objective": objectives.non_finite_grad()}
    return fn, np.float32([[0.2, 0.3], [0.4, 0.1]]), options


def optimistix_root():
    """There is no root where p[0] < p[1]."""
    import optimistix

    def fn(p):
        gap, newton = lambda y, p: y * y - p[0] + p[1], optimistix.Newton(1e-5, 1e-5)
        return optimistix.root_find(gap, newton, jnp.float32(1), p).value

    return fn, np.float32([[2, 0.3], [1.4, 0.1]]), {"domain": domains.box(0, 3)}


def numpyro_density():
    """A valid scale so small or so large that the density is not finite."""
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer.util import log_density

    def model(heights):
        mean = numpyro.sample("mean", dist.Normal(0, 10))
        scale = numpyro.sample("scale", dist.HalfCauchy(1))
        with numpyro.plate("people", len(heights)):
            numpyro.sample("height", dist.Normal(mean, scale), obs=heights)

    fn = lambda values: log_density(model, (jnp.array([1.6, 1.7, 1.9]),), {}, values)[0]
    domain = {"mean": domains.box(-3, 3), "scale": dist.constraints.positive}
    return fn, {"mean": np.float32([1, 2]), "scale": np.float32([0.5, 1])}, {"domain": domain}


def keras_model():
    """The model is called as it is, and a loss takes the logarithm of its softmax."""
    import keras

    keras.utils.set_random_seed(0)
    layers = keras.layers
    hidden = [layers.Dense(16, "relu"), layers.BatchNormalization(), layers.Dropout(0.1)]
    model = keras.Sequential([keras.Input((8,)), *hidden, layers.Dense(4, "softmax")])
    fn = lambda rows: -jnp.log(model(rows))[:, 0]
    seeds = np.random.default_rng(0).normal(size=(4, 8))
    return fn, seeds, {"domain": domains.box(-100, 100), "batched": True}


def nnx_training():
    """Fifty steps of SGD with momentum, which some batches make diverge."""
    import optax
    from flax import nnx

    rngs = nnx.Rngs(0)
    layers = nnx.Linear(4, 16, rngs=rngs), nnx.relu, nnx.Dropout(0.1, rngs=rngs)
    model = nnx.Sequential(*layers, nnx.Linear(16, 1, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.sgd(0.02, 0.9), wrt=nnx.Param)

    @nnx.jit
    def train(state, batch):
        model, optimizer = state
        loss_of = lambda model: jnp.mean((model(batch[:, :4]) - batch[:, 4:]) ** 2)
        loss, gradient = nnx.value_and_grad(loss_of)(model)
        optimizer.update(model, gradient)
        return state, loss

    seeds = np.random.default_rng(0).uniform(-1, 1, (2, 50, 8, 5))
    return jfuzz.rollout(train), seeds, {"params": (model, optimizer), "domain": domains.box(-5, 5)}


CASES = diffrax_solve, diffrax_gradient, optimistix_root, numpyro_density, keras_model, nnx_training
TEST = """
import jax.numpy as jnp
from jfuzz import domains, testing

@testing.fuzz({"logits": domains.arrays((4,), domains.box(-100, 100))})
def test_entropy(logits):
    p = jnp.exp(logits) / jnp.exp(logits).sum()
    return -jnp.sum(p * jnp.log(p))
"""


def first_finding(case):
    fn, seeds, options = case()
    return jfuzz.run(fn, seeds, max_findings=1, **options)


def timed(name, folder):
    """In the process of one row. It prints the seconds, the CPU's seconds and the site."""
    if name == "remembered":
        exec(compile(TEST, pathlib.Path(folder, "test_entropy.py"), "exec"), module := {})
    else:
        with contextlib.suppress(ImportError):  # `solve` imports it only when it is traced.
            __import__(name.partition("_")[0])
        fn, seeds, options = globals()[name]()
    jax.devices()
    started, said = (time.perf_counter(), time.process_time()), "no finding"
    try:
        if name == "remembered":
            module["test_entropy"]()
        elif found := jfuzz.run(fn, seeds, max_findings=1, **options).findings:
            said = found[0].site.primitive
    except AssertionError as error:
        said = "remembered" if "was remembered" in str(error) else "searched"
    print(f"{time.perf_counter() - started[0]:.1f}|{time.process_time() - started[1]:.1f}|{said}")


def row(name, folder):
    env = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    command = [sys.executable, "-m", "benchmarks.ecosystem", "--row", name, folder]
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True)
    return name, *done.stdout.strip().split("|")


def main():
    parser = common.parser(__doc__)
    parser.add_argument("names", nargs="*", help="the rows to run; by default all")
    parser.add_argument("--row", nargs=2, help="used by the benchmark itself")
    args = parser.parse_args()
    if args.row:
        warnings.simplefilter("ignore", jfuzz.HealthWarning)
        return timed(*args.row)
    common.print_machine()
    names = args.names or [case.__name__ for case in CASES] * (not args.quick) + ["remembered"]
    with tempfile.TemporaryDirectory() as folder:
        if "remembered" in names:
            row("remembered", folder)  # The run that finds the failure.
        rows = [row(name, folder) for name in names]
    common.print_table(["program", "seconds", "CPU seconds", "finding"], rows)


if __name__ == "__main__":
    main()
