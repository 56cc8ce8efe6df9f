"""What a user waits for, by the clock: small functions, a test suite, large programs and the demo.

Each part runs in a new process, with an empty persistent cache unless it says otherwise.
"""

import compileall
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np

import jfuzz
from benchmarks import common, small_functions
from jfuzz import domains

SEEDS, BOX = np.linspace(0, 100, 64, dtype=np.float32).reshape(2, 32), domains.box(0, 100)
_IMPORT = "import time, jax; t = time.perf_counter(); import jfuzz; print(time.perf_counter() - t)"


def timed(fn, *args, **options):
    started = time.perf_counter()
    fn(*args, **options)
    return time.perf_counter() - started


def say(what, seconds):
    print(f"| {what} | {seconds} |", flush=True)


def spread(scale=1.0, floor=0.0):
    """The README's function. Another scale is an edit, and a floor repairs it."""
    return lambda x: scale * jnp.sqrt(jnp.mean(x**2) - jnp.mean(x) ** 2 + floor)


def find(fn):
    assert jfuzz.run(fn, SEEDS, domain=BOX, max_findings=1).findings[0].site


def first(quick):
    cached = "the persistent cache" if os.listdir(jax.config.jax_compilation_cache_dir) else "none"
    say(f"The README's finding in a new process, with {cached}", f"{timed(find, spread()):.2f}")


def small(quick):
    def compile_bare(fn):
        jax.jit(jax.vmap(jax.value_and_grad(fn))).lower(np.resize(SEEDS, (64, 32))).compile()

    def median(measure):
        return statistics.median(measure(float(n)) for n in range(2, 3 if quick else 9))

    find(spread())
    say("The same call again", f"{median(lambda _: timed(find, spread())):.2f}")
    pairs = [(timed(find, spread(n)), timed(compile_bare, spread(n))) for n in np.arange(2.0, 9)]
    edited, bare = np.median(pairs, 0)
    say("After an edit: a located, shrunk finding", f"{edited:.2f}")
    say("Compiling `jit(vmap(value_and_grad(fn)))` alone", f"{bare:.2f}")
    clean = median(lambda n: timed(jfuzz.run, spread(n, 1.0), SEEDS, domain=BOX))
    say("After an edit: a clean run of 200,000 executions", f"{clean:.2f}")


def suite(quick):
    import hypothesis
    from hypothesis.extra import numpy as arrays

    def with_hypothesis(fn, shape, low, high):
        compiled, elements = jax.jit(fn), {"min_value": low, "max_value": high}

        @hypothesis.settings(database=None, deadline=None)
        @hypothesis.given(arrays.arrays(np.float32, shape, elements=elements))
        def holds(x):
            assert np.isfinite(compiled(x)).all()

        holds()

    def with_jfuzz(fn, shape, low, high):
        seeds = np.float32(np.random.default_rng(0).uniform(low, high, (4, *shape)))
        jfuzz.testing.assert_no_findings(fn, seeds, domain=domains.box(low, high))

    cases = small_functions.CASES[: 1 if quick else None]
    ours, theirs = np.sum([(timed(with_jfuzz, *c), timed(with_hypothesis, *c)) for c in cases], 0)
    say(f"{len(cases)} small tests under `assert_no_findings`", f"{ours:.1f}")
    say("The same under Hypothesis, with 100 examples each", f"{theirs:.1f}")


def first_step(fn, seeds, **options):
    return f"{timed(jfuzz.run, fn, seeds, max_executions=64, **options):.1f}"


def large(quick):
    def chain(x):
        """Each round has three operations that could go wrong."""
        for n in range(3 if quick else 300):
            y = jnp.sin(x * (1 + n / 1e4))
            x = jnp.log(y * x + 9) + jnp.sqrt(x + y) / (x - y)
        return x

    seeds = np.random.default_rng(0).uniform(2, 3, (4, 16))
    size = len(jax.make_jaxpr(chain)(seeds[0]).eqns)
    seconds = first_step(chain, seeds, domain=domains.box(-3, 3), objective=small_functions.NEVER)
    say(f"The first step in a program of {size:,} operations", seconds)


def transformer(quick):
    import flax.linen as nn

    class Transformer(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            places = self.param("places", nn.initializers.normal(), (32, 128))
            h = nn.Embed(1000, 128)(tokens) + places
            for _ in range(1 if quick else 6):
                h += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(h))
                h += nn.Dense(128)(nn.gelu(nn.Dense(512)(nn.LayerNorm()(h))))
            return nn.log_softmax(nn.Dense(1000)(nn.LayerNorm()(h[-1])))

    model, tokens = Transformer(), np.random.default_rng(0).integers(0, 1000, (8, 32))
    params = jax.block_until_ready(jax.jit(model.init)(jax.random.key(0), tokens[0]))
    seconds = first_step(model.apply, tokens, params=params, domain=domains.box(0, 999))
    say("The first 64 executions of a Flax transformer of 6 layers", seconds)


def memory(quick):
    peaks = []
    for calls in np.array_split(np.arange(2.0, 6 if quick else 202), 4):
        for n in calls:
            find(spread(n))
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
    say("Peak MB after each 50 of 200 different functions", ", ".join(map(str, peaks)))


def nan(quick):
    from benchmarks import mnist

    fn, seeds, params = mnist.nan_problem(100 if quick else 35_000)
    options = {"params": params, "domain": domains.box(-1, 1), "max_findings": 1}
    cold, *warm = (timed(jfuzz.run, fn, seeds, key=key, **options) for key in range(6))
    say("TensorFuzz's NaN, located and shrunk, in a new process", f"{cold:.2f}")
    say("The same in a warm process, the slowest of 5 other keys", f"{max(warm):.2f}")


def command(quick):
    compileall.compile_dir(jfuzz.__path__[0], quiet=1)  # As pip does when it installs.
    imports = [float(subprocess.check_output([sys.executable, "-c", _IMPORT])) for _ in range(3)]
    say("`import jfuzz`, after `import jax`", f"{np.median(imports):.2f}")
    demo = [sys.executable, "-m", "jfuzz", "demo"]
    say("`jfuzz demo`", f"{timed(subprocess.run, demo, check=True, capture_output=True):.0f}")


PARTS = {f.__name__: f for f in (first, small, suite, nan, large, transformer, memory, command)}


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS])
    parser.add_argument("--here", action="store_true", help="in this process")
    options = parser.parse_args()
    if options.here:
        return [PARTS[part](options.quick) for part in options.parts]
    common.print_machine()
    print("| wait | seconds |\n| --- | --- |", flush=True)
    for part in ["first", "suite", "large"] if options.quick else options.parts:
        with tempfile.TemporaryDirectory() as cache:
            settings = {"JAX_COMPILATION_CACHE_DIR": cache}
            settings["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
            if part not in ("first", "command"):
                settings["JAX_ENABLE_COMPILATION_CACHE"] = "0"
            call = [sys.executable, "-m", "benchmarks.waiting", "--here", "--parts", part]
            for _ in range(2 if part == "first" else 1):
                subprocess.check_call(call + ["--quick"] * options.quick, env=os.environ | settings)


if __name__ == "__main__":
    main()
