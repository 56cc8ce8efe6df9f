"""Each feature on a small and a large function, beside the least that its job needs.

The least is to compile the function, with its gradient or in float64 if the job needs that, and to
run it as often. For pytest and the shell it is a process that does so. No cache is kept.
"""

import os
import pathlib
import subprocess
import sys
import tempfile
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jfuzz
from benchmarks import common
from benchmarks.ordinary import Case, bare, weights, with_gradient

EXECUTIONS = 4096
MONITOR_ROUND = 512
TEST = """
from benchmarks import features

def test_runs():
    case = features.CASES["{size}"]
    features.{name}(case.inputs(1)[0])
"""


def student_t(x):
    standard = (x - x.mean()) / jnp.sqrt(x.var() + 0.1)
    return -2.5 * jnp.log1p(standard**2 / 4)


def mixer(patches):
    for _ in range(4):
        normed = jax.nn.standardize(patches, algorithm="stable")
        patches += (jax.nn.silu(normed.T @ weights(32, 64)) @ weights(64, 32)).T
        patches += jax.nn.silu(patches @ weights(64, 128)) @ weights(128, 64)
    return jax.nn.log_softmax(patches.mean(0))


CASES = {"small": Case(student_t, (24,), -4, 4), "large": Case(mixer, (32, 64), -1, 1)}


def jobs(size, folder):
    """For each feature, the call and the least that it needs."""
    case = CASES[size]
    fn, seeds, batch = case.fn, case.inputs(4), case.inputs(64)
    domain = jfuzz.domains.box(case.low, case.high)
    search = {"domain": domain, "max_executions": EXECUTIONS}
    rewritten = lambda x: fn(x) * 3 / 3

    def in_both_dtypes(*functions):
        for function in functions:
            bare(function, batch, EXECUTIONS)
            with jax.enable_x64(True):
                bare(function, np.float64(batch), EXECUTIONS)

    def watch():
        monitor = jfuzz.training.Monitor(
            lambda scale, x: fn(scale * x).sum(), domain=domain, seeds=lambda rows: rows
        )
        monitor(jnp.float32(1), seeds)

    def process(*arguments):
        root = str(pathlib.Path(__file__).parents[1])
        env = os.environ | {"PYTHONPATH": root, "JAX_ENABLE_COMPILATION_CACHE": "false"}
        command = [sys.executable, "-m", *arguments]
        return lambda: subprocess.run(command, cwd=folder, env=env, capture_output=True, check=True)

    np.save(folder / "seeds.npy", seeds)
    (folder / "test_it.py").write_text(TEST.format(size=size, name=fn.__name__))
    shell = "run", f"{__spec__.name}:{fn.__name__}", "--seeds", "seeds.npy"
    bare_process = process(__spec__.name, "--bare", size)
    return {
        "run": (
            lambda: jfuzz.run(fn, seeds, **search),
            lambda: bare(with_gradient(fn), batch, EXECUTIONS),
        ),
        "compare": (
            lambda: jfuzz.compare(rewritten, fn, seeds, **search),
            lambda: in_both_dtypes(rewritten, fn),
        ),
        "explain": (
            lambda: jfuzz.explain(fn, seeds[0]),
            lambda: bare(with_gradient(fn), seeds[:1], 1),
        ),
        "worst_error": (lambda: jfuzz.worst_error(fn, seeds, **search), lambda: in_both_dtypes(fn)),
        "verify": (
            lambda: jfuzz.verify(fn, seeds, objective=jfuzz.objectives.non_finite(), domain=domain),
            lambda: bare(fn, seeds, 4),
        ),
        "Monitor": (watch, lambda: bare(with_gradient(fn), batch, MONITOR_ROUND)),
        "pytest --jfuzz": (process("pytest", f"--jfuzz={__spec__.name}"), bare_process),
        "jfuzz run": (process("jfuzz", *shell, f"--max-executions={EXECUTIONS}"), bare_process),
    }


def cold(job):
    common.forget_compilations()
    return common.timed(job)


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", help="names of features")
    parser.add_argument("--bare", choices=CASES, help="be the process that does the least")
    options = parser.parse_args()
    if case := CASES.get(options.bare):
        return bare(with_gradient(case.fn), case.inputs(64), EXECUTIONS)
    common.print_machine()
    warnings.simplefilter("ignore", jfuzz.HealthWarning)
    jfuzz.run(jnp.log, np.float32([[1, 2]]), max_executions=64)  # The imports are not timed.
    only, rows = ["run", "explain"] if options.quick else options.only, []
    for size in ["small"] if options.quick else CASES:
        with tempfile.TemporaryDirectory() as folder:
            for name, pair in jobs(size, pathlib.Path(folder)).items():
                if name in (only or [name]):
                    ours, least = map(cold, pair)
                    rows.append((name, size, f"{ours:.2f}", f"{least:.2f}", f"{ours / least:.1f}"))
    common.print_table(["feature", "function", "seconds", "the least", "ratio"], rows)


if __name__ == "__main__":
    main()
