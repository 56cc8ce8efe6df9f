"""Exact values and derivatives of the catalogue's functions, from mpmath."""

import functools

import mpmath
import numpy as np
from mpmath import mp, mpf

from benchmarks.sweep import recurrences

DIGITS = 160
_STEPS = mpf(10) ** -60, mpf(10) ** -70
_FAR = 2e6  # Past this many standard deviations, mpmath overflows.


def _elementwise(fn, arguments=1):
    return np.frompyfunc(fn, arguments, 1)


exp, log, sqrt, tanh = map(_elementwise, (mp.exp, mp.log, mp.sqrt, mp.tanh))
softplus = _elementwise(lambda x: max(x, 0) + mp.log1p(mp.exp(-abs(x))))


def logsumexp(x):
    return max(x) + mp.log(sum(mp.exp(each - max(x)) for each in x))


def softmax(x):
    return exp(x - logsumexp(x))


def mean(x):
    return sum(x) / len(x)


def var(x):
    return mean((x - mean(x)) ** 2)


def sparsemax(x):
    top = sorted(x, reverse=True)
    threshold = max((sum(top[: n + 1]) - 1) / (n + 1) for n in range(len(x)))
    return np.array([max(each - threshold, 0) for each in x])


def interpolate(x, xs, ys):
    if not xs[0] <= x < xs[-1]:
        return ys[0] if x < xs[0] else ys[-1]
    n = max(n for n, start in enumerate(xs) if start <= x)
    return ys[n] + (ys[n + 1] - ys[n]) * (x - xs[n]) / (xs[n + 1] - xs[n])


def det(a):
    minors = (np.delete(a[1:], n, axis=1) for n in range(len(a)))
    return sum((-1) ** n * a[0, n] * det(minor) for n, minor in enumerate(minors)) if a.size else 1


def lgamma(x):
    return mp.loggamma(x).real


def ncdf(x):
    return mp.ncdf(x) if abs(x) <= _FAR else mpf(x > 0)


def normal_mass(low, high):
    """It is taken in the nearer tail, where nothing cancels."""
    return ncdf(-low) - ncdf(-high) if low > 0 else ncdf(high) - ncdf(low)


def entropy(p):
    return -sum(each * mp.log(each) for each in p if each)


def kept(x, keep):
    """The first element, and those of the others that `keep` marks."""
    return x[np.array([1, *keep], bool)]


def spline(widths, heights, slopes):
    """The knots of a rational quadratic spline on [0, 1], with Distrax's least sizes."""
    least = mpf("1e-4")
    edges = [[0, *(softmax(x) * (1 - len(x) * least) + least).cumsum()] for x in (widths, heights)]
    return *edges, softplus(slopes + mp.log(mp.expm1(1 - least))) + least


def unspline(y, xs, ys, slopes):
    """The inverse of that spline (Durkan et al., Neural Spline Flows, 2019)."""
    n = max(n for n in range(len(ys) - 1) if ys[n] <= y)
    width, height, rise = xs[n + 1] - xs[n], ys[n + 1] - ys[n], y - ys[n]
    slope = height / width
    bend = slopes[n] + slopes[n + 1] - 2 * slope
    a, b = height * (slope - slopes[n]) + rise * bend, height * slopes[n] - rise * bend
    return xs[n] + width * 2 * slope * rise / (b + mp.sqrt(b * b + 4 * a * slope * rise))


_NAMES = {name: getattr(mpmath, name) for name in dir(mpmath) if not name.startswith("_")} | {
    "exp": exp, "log": log, "sqrt": sqrt, "tanh": tanh, "softplus": softplus, "mean": mean,
    "var": var, "logsumexp": logsumexp, "softmax": softmax, "sparsemax": sparsemax, "det": det,
    "interpolate": interpolate, "lgamma": lgamma, "outer": np.outer, "one": mpf(1),
    "reduce": functools.reduce,
    "sigmoid": lambda x: 1 / (1 + exp(-x)),
    "norm": lambda x: mp.sqrt(x @ x),
    "standardized": lambda x, epsilon: (x - mean(x)) / mp.sqrt(var(x) + epsilon),
    "attention": lambda q, k: np.array([softmax(row) for row in q @ k.T / mp.sqrt(q.shape[1])]),
    "xlogy": _elementwise(lambda x, y: x * mp.log(y) if x else mpf(0), 2),
    "lbeta": lambda a, b: lgamma(a) + lgamma(b) - lgamma(a + b),
    "ncdf": ncdf, "normal_mass": normal_mass, "entropy": entropy, "kept": kept, "spline": spline,
    "unspline": unspline, **{name: getattr(recurrences, name) for name in recurrences.__all__},
    "solve": lambda a, b: [*mp.lu_solve(mp.matrix(np.array(a).tolist()), mp.matrix(b.tolist()))],
    "betainc": lambda a, b, x: mp.betainc(a, b, 0, x, regularized=True),
    "gammaincc": lambda a, x: mp.gammainc(a, x, regularized=True),
    "expm": lambda a: mp.expm(mp.matrix(a.tolist())).tolist(),
    "eigenvalues": lambda a: [*mp.eigsy(mp.matrix(a.tolist()), eigvals_only=True)],
}  # fmt: skip


def point(entry, arguments):
    """The arguments as arrays of mpmath's numbers, or of ints."""
    return {
        name: np.array(_elementwise(int if span.whole else mpf)(arguments[name]), object)
        for name, span in entry.ranges.items()
    }


@mp.workdps(DIGITS)
def value(entry, at):
    """The flat output. It is NaN where the function has no real value."""
    try:
        flat = np.array(
            eval(entry.exact, _NAMES | {k: v[()] for k, v in at.items()}), object
        ).ravel()
    except (ZeroDivisionError, ValueError):  # A pole.
        return np.array([mp.nan])
    return np.array([mp.nan if mp.im(y) else mpf(mp.re(y)) for y in flat])


def places(entry, at):
    """Each element of each float argument, in the order of the Jacobian's columns."""
    floats = [name for name, span in entry.ranges.items() if not span.whole]
    return [(name, index) for name in floats for index in np.ndindex(at[name].shape)]


@mp.workdps(DIGITS)
def moved(entry, at, place, step):
    """The point with one element moved, or None if that leaves its range."""
    name, index = place
    changed, span = at[name].copy(), entry.ranges[name]
    changed[index] += step
    inside = float(np.float32(span.low)) <= changed[index] <= float(np.float32(span.high))
    return at | {name: changed} if inside else None


@mp.workdps(DIGITS)
def jacobian(entry, at):
    """[outputs, places]. It is NaN where the slope depends on the side or the step."""
    here, columns = value(entry, at), []
    for place in places(entry, at):
        steps = [-_STEPS[0], *_STEPS, -_STEPS[1]]
        near = [(step, moved(entry, at, place, step)) for step in steps]
        slopes = [(value(entry, there) - here) / step for step, there in near if there]
        columns.append([_common(each) for each in zip(*np.broadcast_arrays(*slopes))])
    return np.array(np.broadcast_arrays(*map(np.array, columns))).T


def _common(slopes):
    first = slopes[0]
    return first if all(abs(s - first) <= 1e-9 * abs(first) + 1e-20 for s in slopes) else mp.nan
