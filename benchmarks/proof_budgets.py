"""How far `verify` and `analyze_noise` overrun `max_seconds`, and how soon Ctrl-C returns.

python -m benchmarks.proof_budgets [--quick]
"""

import itertools
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np

import jfuzz
from benchmarks import common
from jfuzz import domains, objectives

COMPILING = "/jax/core/compile/backend_compile_duration"
TICK = 0.05


def long_scan(x):
    return jax.lax.scan(lambda h, _: (0.999 * h + 0.01 * jnp.sin(h), None), x, length=10_000)[0]


def cases(shrink):
    rng = np.random.default_rng(0)
    draw = lambda *shape: np.float32(rng.uniform(0.5, 1, shape))
    leaves = [draw(1, 2) for _ in range(300 // shrink)]
    yield "20,000 seeds", jnp.tanh, draw(20_000 // shrink, 4)
    yield "300 leaves", lambda x: jnp.tanh(sum(x)), leaves
    yield (
        "a million elements",
        lambda x: jnp.tanh(x).reshape(2, -1).mean(1),
        draw(1, 10**6 // shrink),
    )
    yield "10,000 steps", long_scan, draw(1, 4)


def calls(fn, seeds, seconds):
    options = {"domain": domains.ball(0.01), "max_seconds": seconds}
    for objective in (objectives.non_finite(), objectives.violates(lambda x, y: y)):
        yield objective.factory, lambda o=objective: jfuzz.verify(fn, seeds, objective=o, **options)
    if isinstance(seeds, np.ndarray):
        labels = np.argmax(jax.jit(jax.vmap(fn))(seeds), 1)
        yield "analyze_noise", lambda: jfuzz.analyze_noise(fn, seeds, labels, max_seconds=seconds)


def measure(call, compilations):
    """Seconds in all, those of compiling, and the longest wait of a signal outside compiling."""
    ticks = [time.monotonic()]
    compilations.clear()
    signal.signal(signal.SIGALRM, lambda *_: ticks.append(time.monotonic()))
    signal.setitimer(signal.ITIMER_REAL, TICK, TICK)
    try:
        call()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    ticks.append(time.monotonic())

    def compiling(start, stop):
        return sum(max(min(stop, b) - max(start, a), 0) for a, b in compilations)

    wait = max(b - a - compiling(a, b) for a, b in itertools.pairwise(ticks))
    return ticks[-1] - ticks[0], compiling(ticks[0], ticks[-1]), wait


def main():
    parser = common.parser(__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=3.0)
    args, compilations, rows = parser.parse_args(), [], []

    def note(event, seconds, **_):
        if event == COMPILING:
            compilations.append((time.monotonic() - seconds, time.monotonic()))

    jax.monitoring.register_event_duration_secs_listener(note)
    common.print_machine()
    seconds = 0.2 if args.quick else args.seconds
    for size, fn, seeds in itertools.islice(cases(20 if args.quick else 1), 1 if args.quick else 4):
        for name, call in calls(fn, seeds, seconds):
            rows.append((size, name, *(f"{s:.1f}" for s in measure(call, compilations))))
    header = "size", "call", f"seconds, of {seconds}", "compiling", "longest wait for Ctrl-C"
    common.print_table(header, rows)


if __name__ == "__main__":
    main()
