"""How large an error does `worst_error` find, beside sampling, Hypothesis and brute force?

Without --data: functions of one float32, against every float32 of their range.
With --data, a folder of FPBench's .fpcore files and an index.csv: its boxed straight-line
expressions in float32, against uniform sampling and Hypothesis with `target()` on equal budgets.
Every error in that table is computed again by mpmath, from the function's output under `jax.jit`.
"""

import math
import pathlib
import sys
import warnings

import hypothesis
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
from hypothesis import strategies

import jfuzz
from benchmarks import common, fpcore

# Each takes its library, so that NumPy gives the reference. Constants are exact in float32.
OF_ONE_FLOAT = {
    "(exp(x) - 1) / x": (lambda x, xp: (xp.exp(x) - 1) / x, 0.01, 0.5, "absolute"),
    "1 - cos(x)": (lambda x, xp: 1 - xp.cos(x), 0.03, 1, "relative"),
    "sqrt(x + 1) - sqrt(x)": (lambda x, xp: xp.sqrt(x + 1) - xp.sqrt(x), 16, 1000, "ulp"),
    "log(1 + exp(x))": (lambda x, xp: xp.log(1 + xp.exp(x)), 0.5, 20, "absolute"),
    "x^3 - 3x^2 + 3x - 1": (lambda x, xp: ((x - 3) * x + 3) * x - 1, 0.25, 4, "absolute"),
    "x^2 - 2": (lambda x, xp: (x + 1) * (x - 1) - 1, 1, 8, "relative"),
    "tanh(x)": (lambda x, xp: xp.tanh(x), 0.25, 10, "ulp"),
    "sin(100 x)": (lambda x, xp: xp.sin(100 * x), 0.5, 20, "absolute"),
    "x / (1 + exp(-x))": (lambda x, xp: x / (1 + xp.exp(-x)), 0.25, 10, "ulp"),
    "log(x) / (x - 1)": (lambda x, xp: xp.log(x) / (x - 1), 1.001, 30, "relative"),
}
CHUNK = 1 << 18


def error(measure, y, truth):
    """For float64 arrays. A reference that is not finite says nothing."""
    with np.errstate(all="ignore"):
        size = np.maximum(np.abs(truth), np.finfo(np.float32).tiny)
        gap = np.abs(y - truth)
        if measure != "absolute":
            gap = gap / (size if measure == "relative" else np.ldexp(1.0, np.frexp(size)[1] - 24))
    return np.where(np.isfinite(truth), np.where(np.isnan(gap), np.inf, gap), 0)


def draws(low, high, count, key):
    return np.float32(np.random.default_rng(key).uniform(low, high, (count, *np.shape(low))))


def by_jfuzz(fn, low, high, measure, budget, key):
    options = dict(domain=jfuzz.domains.box(low, high), max_executions=budget, key=key)
    return jfuzz.worst_error(fn, draws(low, high, 8, key), measure=measure, **options).findings[0]


def by_brute_force(formula, low, high, measure):
    first, last = np.float32([low, high]).view(np.int32).tolist()
    fn, worst = jax.jit(lambda x: formula(x, jnp)), 0
    for start in range(first, last + 1, CHUNK):
        xs = np.minimum(np.arange(start, start + CHUNK, dtype=np.int32), last).view(np.float32)
        worst = max(worst, error(measure, np.float64(fn(xs)), formula(np.float64(xs), np)).max())
    return worst


def of_one_float(options):
    rows, shares = [], []
    for name, (formula, *ends, measure) in list(OF_ONE_FLOAT.items())[
        : 1 if options.quick else None
    ]:
        low, high = np.float32([ends[0], 1.1 * ends[0]] if options.quick else ends)
        true, fn = by_brute_force(formula, low, high, measure), lambda x, f=formula: f(x, jnp)
        found, sampled = [], []
        for key in range(options.keys):
            found.append(by_jfuzz(fn, low, high, measure, options.budget, key).error / true)
            xs = draws(low, high, options.budget, key)
            errors = error(measure, np.float64(jax.jit(fn)(xs)), formula(np.float64(xs), np))
            sampled.append(errors.max() / true)
        rows.append((name, measure, f"{true:.3g}", f"{min(found):.3f}", f"{min(sampled):.3f}"))
        shares += found
    header = ["function", "measure", "true worst", "worst_error's share", "sampling's share"]
    common.print_table(header, rows)
    print(f"Shares are the least of {options.keys} keys, with {options.budget:,} executions.")
    print(f"At least 0.9 of the true worst: {sum(s >= 0.9 for s in shares)} of {len(shares)} runs")


class Contest:
    def __init__(self, expression, measure):
        self.expression, self.measure = expression, measure
        self.fn = lambda x: expression(x, jnp, jnp.float32)
        self.alone, self.batched = jax.jit(self.fn), jax.jit(jax.vmap(self.fn))

    def in_float64(self, xs):
        with np.errstate(all="ignore"):
            return self.expression(np.float64(xs).T, np, np.float64)

    def by_mpmath(self, x):
        with mpmath.workprec(200):
            try:
                truth = self.expression([mpmath.mpf(float(a)) for a in x], mpmath, mpmath.mpf)
            except ZeroDivisionError:
                return 0.0
        return float(error(self.measure, np.float64(self.alone(x)), np.float64(truth)))

    def by_jfuzz(self, budget, key):
        """The error, and whether mpmath confirms what was reported."""
        ends = self.expression.low, self.expression.high
        finding = by_jfuzz(self.fn, *ends, self.measure, budget, key)
        confirmed = self.by_mpmath(np.asarray(finding.input))
        return confirmed, math.isclose(finding.error, confirmed, rel_tol=1e-4), finding.site

    def by_sampling(self, budget, key):
        xs = draws(self.expression.low, self.expression.high, budget, key)
        errors = error(self.measure, np.float64(self.batched(xs)), self.in_float64(xs))
        return max(self.by_mpmath(x) for x in xs[np.argsort(errors)[-8:]])

    def by_hypothesis(self, budget, key):
        ends = zip(self.expression.low.tolist(), self.expression.high.tolist())
        seen = []

        @hypothesis.seed(key)
        @hypothesis.settings(
            max_examples=budget,
            database=None,
            deadline=None,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(strategies.tuples(*(strategies.floats(*e, width=32) for e in ends)))
        def climb(values):
            x = np.float32(values)
            gap = float(error(self.measure, np.float64(self.alone(x)), self.in_float64(x)))
            seen.append((gap, values))
            hypothesis.target(min(gap, 1e300))

        climb()
        return self.by_mpmath(np.float32(max(seen)[1]))


def summary(rival, budget, pairs):
    ours, theirs = np.array(pairs).T
    with np.errstate(all="ignore"):
        ratios = np.where(ours == theirs, 1, ours / theirs)
    least, median = ratios.min(), np.median(ratios)
    print(
        f"Against {rival}, {budget:,} executions each: at least equal in {np.sum(ratios >= 1)} of "
        f"{len(ratios)} runs; ratio at least {least:.3f}, median {median:.3f}"
    )


def of_fpbench(options):
    rows, sampled, targeted, confirmed, located = [], [], [], [], []
    for expression in list(fpcore.read(options.data))[options.start :: options.every]:
        contest, keys = Contest(expression, options.measure), range(options.keys)
        ours, agrees, sites = zip(*(contest.by_jfuzz(options.budget, key) for key in keys))
        pairs = [(ours[key], contest.by_sampling(options.budget, key)) for key in keys]
        sampled, confirmed, located = [*sampled, *pairs], [*confirmed, *agrees], [*located, *sites]
        ratios = [f"{a / b:.3f}" if a != b and b else "1" for a, b in pairs]
        rows.append([expression.name, f"{max(ours):.3g}", " ".join(ratios), ""])
        if options.hypothesis:
            short, theirs = (
                contest.by_jfuzz(options.hypothesis, 0),
                contest.by_hypothesis(options.hypothesis, 0),
            )
            targeted.append((short[0], theirs))
            confirmed.append(short[1])
            rows[-1][-1] = f"{short[0] / theirs:.3f}" if short[0] != theirs and theirs else "1"
        print(*rows[-1], file=sys.stderr, flush=True)  # The table is minutes away.
    common.print_table(["expression", "error", "ratio to sampling", "to Hypothesis"], rows)
    summary("uniform sampling", options.budget, sampled)
    if targeted:
        summary("Hypothesis", options.hypothesis, targeted)
    print(f"Confirmed by mpmath: {sum(confirmed)} of {len(confirmed)}")
    print(f"With a line: {sum(map(bool, located))} of {len(located)}")


def main():
    arguments = common.parser(__doc__)
    arguments.add_argument("--data", type=pathlib.Path)
    arguments.add_argument("--measure", default="absolute", help="for FPBench")
    arguments.add_argument("--budget", type=int, default=30_000)
    arguments.add_argument("--keys", type=int, default=3)
    arguments.add_argument("--every", type=int, default=1, help="take each nth expression only")
    arguments.add_argument("--start", type=int, default=0, help="skip so many expressions")
    arguments.add_argument("--hypothesis", type=int, default=1000, help="its budget, as it is slow")
    options = arguments.parse_args()
    if options.quick:
        options.keys, options.budget = 1, 2000
    common.print_machine()
    warnings.simplefilter("ignore", jfuzz.HealthWarning)
    (of_fpbench if options.data else of_one_float)(options)


if __name__ == "__main__":
    main()
