"""Checks `jfuzz.output_range` against sampled values. A claim is a finite bound on one element."""

import jax
import numpy as np
from jax import lax

import jfuzz
from benchmarks.soundness import programs
from jfuzz import domains

_POINTS, _SECONDS = 2048, 15


def trial(number):
    with jax.enable_x64(programs.needs_x64(number)):
        return _trial(number)


def _trial(number):
    case, rng = programs.sample(number, over_reals=True), np.random.default_rng(number)
    moves, radius = [a.dtype == case.dtype for a in case.seed], rng.choice([2**-6, 0.25, 2])
    domain = [domains.ball(radius) if m else domains.fixed() for m in moves]
    seeds, points = [a[None] for a in case.seed], []
    for a, m in zip(case.seed, moves):  # A third of the values are on the box's faces.
        shares = np.clip(rng.uniform(-1.5, 1.5, (_POINTS, *a.shape)), -1, 1)
        points.append((np.float64(a) + m * radius * shares).astype(a.dtype))

    def fn(x):
        return case.fn(x)[-1].ravel()[:2]

    ranges = jfuzz.output_range(fn, seeds, domain=domain, max_seconds=_SECONDS)
    values, ends = np.float64(lax.map(jax.jit(fn), points)), np.stack([ranges.low, ranges.high])
    is_inside = (ranges.low <= values) & (values <= ranges.high) | np.isinf(ends).all(0)
    record = {"kind": case.dtype.name, "claims": ends.size, "proved": int(np.isfinite(ends).sum())}
    if not is_inside.all() or "outside its bounds" in ranges.reasons[0]:
        sampled = values.min(0), values.max(0)
        record["false"] = f"{case.source}\n# radius {radius}, sampled {sampled}\n{ranges}"
    return record
