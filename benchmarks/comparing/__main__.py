"""`compare` on 25 correct pairs and on generated one-line faults, beside `allclose`.

A mutant counts if it still runs, keeps its shapes, and in float64 differs from the original on one
of 200 random inputs. Each is searched in float32 and in bfloat16.
"""

import collections
import itertools
import pathlib
import random
import statistics
import tempfile
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jfuzz
from benchmarks import common
from benchmarks.comparing import mutating, written
from benchmarks.comparing.pairs import PAIRS, domain_of, draw

SOURCE = pathlib.Path(written.__file__).read_text(encoding="utf-8")
TOLERANCES = 1e-4, 1e-2
WITHIN = 2  # Lines.


def with_gradient(fn, name):
    """A test of a custom rule looks at its gradient too."""
    if not name.startswith("fused"):
        return fn
    return lambda *x: (fn(*x), jax.grad(lambda x: fn(*x).sum())(x))


def are_close(fn, reference, name, dtype, tolerance, draws):
    rng, both = np.random.default_rng(0), [jax.jit(with_gradient(f, name)) for f in (fn, reference)]
    for _ in range(draws):
        x = draw(PAIRS[name][1], rng, dtype)
        for pair in zip(*(jax.tree.leaves(f(*x)) for f in both)):
            if not np.allclose(*map(np.float64, pair), tolerance, tolerance):
                return False
    return True


def is_a_fault(fn, name):
    original, x = getattr(written, name), draw(PAIRS[name][1], np.random.default_rng(0), "float32")
    try:
        shapes = [jax.eval_shape(with_gradient(f, name), *x) for f in (fn, original)]
    except Exception:  # The mutant doesn't run.
        return False
    return shapes[0] == shapes[1] and not are_close_in_float64(fn, original, name)


def are_close_in_float64(fn, original, name):
    """With the casts to float32 taken out, since they would hide a small change."""
    single, jnp.float32 = jnp.float32, jnp.float64
    try:
        with jax.enable_x64(True):
            return are_close(fn, original, name, "float64", 1e-9, 200)
    finally:
        jnp.float32 = single


def compared(fn, name, dtype, executions):
    reference, inputs = PAIRS[name]
    domain = domain_of(inputs, dtype)
    return jfuzz.compare(fn, reference, domain=domain, max_executions=executions, max_findings=1)


def correct_pairs(names, dtypes, executions):
    rows = []
    for dtype in dtypes:
        alarms = collections.Counter()
        for name in names:
            fn, started = getattr(written, name), time.perf_counter()
            result = compared(fn, name, dtype, executions)
            print(name, dtype, result.status, f"{time.perf_counter() - started:.0f} s", flush=True)
            if result.status != "passed":
                print(result)
            alarms["compare"] += result.status != "passed"
            for tolerance in TOLERANCES:
                alarms[tolerance] += not are_close(fn, PAIRS[name][0], name, dtype, tolerance, 5)
        rows.append([dtype, len(names), *alarms.values()])
    header = "dtype", "correct pairs", "flagged by compare"
    common.print_table([*header, *(f"by allclose at {t}" for t in TOLERANCES)], rows)


def faults(names, seed, folder):
    """Without end, each pair in turn."""
    rng, own = random.Random(seed), {name: [*mutating.mutants(SOURCE, [name])] for name in names}
    for mutants in own.values():
        rng.shuffle(mutants)
    numbers = itertools.count()
    while any(own.values()):
        for name, mutants in own.items():
            while mutants:
                mutant, path = mutants.pop(), folder / f"mutant_{next(numbers)}.py"
                fn = getattr(mutating.imported(mutant.applied_to(SOURCE), path), name)
                if is_a_fault(fn, name):
                    yield name, mutant, path, fn
                    break


def mutants(names, dtypes, count, seed, executions, shows):
    counts = {dtype: collections.Counter() for dtype in dtypes}
    seconds = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        chosen = itertools.islice(faults(names, seed, pathlib.Path(folder)), count)
        for (name, mutant, path, fn), dtype in ((m, dtype) for m in chosen for dtype in dtypes):
            started, result = time.perf_counter(), compared(fn, name, dtype, executions)
            seconds[dtype].append(time.perf_counter() - started)
            site = result.findings[0].site if result.findings else None
            outcome = mutating.placement(site, path, mutant.line, WITHIN)
            outcome = outcome if result.findings else "missed"
            counts[dtype][outcome] += 1
            for tolerance in TOLERANCES:
                is_caught = not are_close(fn, PAIRS[name][0], name, dtype, tolerance, 5)
                counts[dtype][tolerance] += is_caught
            print(f"{name} {dtype}, {mutant.text} on line {mutant.line}: {outcome}", flush=True)
            if shows and outcome != "placed":
                print(result)
    outcomes = "missed", "placed", "stretch", "no line", "wrong line"
    header = "dtype", "mutants", *outcomes, *(f"caught by allclose at {t}" for t in TOLERANCES)
    rows = [
        [dtype, len(seconds[dtype]), *(own[key] for key in (*outcomes, *TOLERANCES))]
        + [f"{statistics.median(seconds[dtype]):.1f}"]
        for dtype, own in counts.items()
    ]
    common.print_table([*header, "median seconds"], rows)


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--part", choices=["correct", "mutants"])
    parser.add_argument("--only", nargs="+", default=list(PAIRS), help="names of pairs")
    parser.add_argument("--dtypes", nargs="+")
    parser.add_argument("--executions", type=int, default=100_000, help="for a correct pair")
    parser.add_argument("--count", type=int, default=300, help="of mutants")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", action="store_true", help="the reports that weren't placed")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 4)
    common.print_machine()
    warnings.simplefilter("ignore", jfuzz.HealthWarning)
    if options.quick:
        vars(options).update(only=["huber_loss"], dtypes=["float32"], executions=64, count=1)
    if options.part != "mutants":
        dtypes = options.dtypes or ["float32", "bfloat16", "float16"]
        correct_pairs(options.only, dtypes, options.executions)
    if options.part != "correct":
        dtypes = options.dtypes or ["float32", "bfloat16"]
        mutants(options.only, dtypes, options.count, options.seed, 4096, options.show)


if __name__ == "__main__":
    main()
