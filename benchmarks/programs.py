"""What shapes that vary and params that move cost: seconds over sizes 1 to 64, and memory.

Each line runs in a process of its own, so it compiles everything, and its peak memory is its own.
"""

import json
import resource
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import jfuzz
from benchmarks import common, small_functions
from jfuzz import domains

SMALL = {
    "softmax": jax.nn.softmax,
    "layer_norm": small_functions.layer_norm,
    "moving_average": small_functions.moving_average,
}
LAYERS = 4


def over_sizes(name, high):
    domain = domains.arrays((domains.size(1, high), 4), domains.box(-3, 3))
    result = jfuzz.run(SMALL[name], domain=domain)
    assert not result.findings, result
    return f"{name}, sizes 1 to {high}", result, f"{result.status} at {len(result.shapes)} shapes"


def bare_compilation(name, result):
    batched = jax.jit(jax.vmap(jax.value_and_grad(lambda x: SMALL[name](x).sum())))
    for tried in result.shapes:
        batched.lower(np.zeros((64, *json.loads(tried.shape)), np.float32)).compile()


def naive_loss(layers, x):
    for w, b in layers[:-1]:
        x = jax.nn.relu(x @ w + b)
    scores = jnp.exp(x @ layers[-1][0] + layers[-1][1])
    return -jnp.log(scores[0] / scores.sum())


def with_weights(width, fraction):
    """With no `fraction`, the params stay as they are."""
    random = np.random.default_rng(0)
    layers = [
        (
            random.standard_normal((width, width), np.float32) * np.float32((2 / width) ** 0.5),
            np.zeros(width, np.float32),
        )
        for _ in range(LAYERS)
    ]
    result = jfuzz.run(
        naive_loss,
        random.random((4, width), np.float32),
        params=layers,
        params_domain=fraction and domains.relative(fraction),
        domain=domains.box(0, 1),
        max_findings=1,
        max_executions=256,
        max_seconds=60,
    )
    outcome = "clean"
    for finding in result.findings:
        assert not jnp.isfinite(jax.jit(naive_loss)(finding.params or layers, finding.input))
        outcome = f"found: {(*finding.params_changes, 'no weight changed')[0]}"
    weights = sum(a.size for a in jax.tree.leaves(layers))
    return (
        f"{weights:,} params, " + (f"relative({fraction})" if fraction else "fixed"),
        result,
        outcome,
    )


def measure(kind, *options):
    started = time.perf_counter()
    name, result, outcome = {"sizes": over_sizes, "weights": with_weights}[kind](*options)
    seconds, use = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF)
    megabytes = use.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    figures = f"{result.executions:,}", f"{seconds:.1f}", f"{time.process_time():.1f}"
    bare = f"{common.timed(bare_compilation, options[0], result):.1f}" if kind == "sizes" else ""
    return name, outcome, *figures, f"{megabytes:,.0f}", bare


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--only", choices=("sizes", "weights"))
    parser.add_argument("--line", type=json.loads, help="measure one line, in this process")
    args = parser.parse_args()
    if args.line:
        print(json.dumps(measure(*args.line)))
        return
    lines = [("sizes", name, 64) for name in SMALL]
    lines += [("weights", 1600, None), ("weights", 1600, 0.5)]
    lines = [("sizes", "softmax", 2), ("weights", 8, 0.5)] if args.quick else lines
    command = [sys.executable, "-m", "benchmarks.programs", "--line"]
    rows = [
        json.loads(subprocess.check_output([*command, json.dumps(line)]))
        for line in lines
        if args.only in (None, line[0])
    ]
    common.print_machine()
    header = "search", "outcome", "executions", "seconds", "CPU seconds, with imports", "peak MB"
    common.print_table([*header, "seconds to compile the shapes, bare"], rows)


if __name__ == "__main__":
    main()
