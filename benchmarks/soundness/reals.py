"""Asks for bounds over the reals that a known input breaks, and for some that seem to hold."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.soundness import programs
from jfuzz import domains, objectives
from jfuzz._bounds.reals.branching import Search
from jfuzz._bounds.reals.graph import Unsupported
from jfuzz._bounds.subject import Property, Subject
from jfuzz._frontends.target import Target

_BOXES, _POINTS, _STEPS = 16, 512, 3
_MOST_MOVING = 3  # Elements of each array. With few inputs, boxes are halved.


class _Unrefuting(Search):
    """No search for failures, which would hide a false proof."""

    def _probe(self, *args):
        pass


def trial(number):
    with jax.enable_x64(programs.needs_x64(number)), np.errstate(all="ignore"):
        return _trial(number)


def _trial(number):
    case, rng = programs.sample(number, over_reals=True), np.random.default_rng(number)
    side, fraction = rng.choice([-1, 1]), rng.choice([1e-3, 0.02, 0.3, 1.5])

    def fn(x):
        return (side * case.fn(x["at"])[-1].ravel()[0]).astype(jnp.float32)

    def centre(a):
        size = 10 ** rng.choice([-5, -2, 0, 0, 0, 0, 1, 2, 4], (_BOXES, *(1,) * a.ndim)).astype(
            float
        )
        values = size * rng.normal(0.5, 1, (_BOXES, *a.shape))
        return (values if a.dtype == case.dtype else np.broadcast_to(a, values.shape)).astype(
            a.dtype
        )

    centres = [*map(centre, case.seed)]
    moving = [
        np.arange(a.size).reshape(a.shape) < _MOST_MOVING * (a.dtype == case.dtype)
        for a in case.seed
    ]
    shares = (np.clip(rng.uniform(-1.5, 1.5, (_POINTS, *a.shape)), -1, 1) for a in centres)
    points = []
    for a, share, moves in zip(centres, shares, moving):
        wide, reach = np.float64(a), fraction * np.abs(np.float64(a)) * moves
        drawn = (wide + reach * share).astype(a.dtype)
        points.append(np.where(np.abs(np.float64(drawn) - wide) <= reach, drawn, a))
    rows = [a.reshape(-1, *a.shape[2:]) for a in points]
    values = jax.jit(lambda xs: lax.map(lambda x: fn({"at": x}), xs))(rows)
    values = np.nan_to_num(
        np.reshape(values, (_POINTS, _BOXES)), nan=np.inf, posinf=1e38, neginf=-1e38
    )
    top, spread = np.minimum(values.max(0), 1e38), np.float64(values.max(0)) - values.min(0)
    just_false = top - np.maximum(np.abs(top) * 2e-7, 1e-36)
    roomy = np.minimum(top + spread + 0.05 * np.abs(top) + 1e-3, 1e38)
    seeds = {
        "at": [np.concatenate([a, a]) for a in centres],
        "limit": np.float32([*just_false, *roomy]),
    }
    parts = [
        domains.masked(domains.relative(fraction), m) if m.any() else domains.fixed()
        for m in moving
    ]
    subject = Subject(
        Target.of(fn, None, False), [], seeds, {"at": parts, "limit": domains.fixed()}
    )
    objective = objectives.violates(lambda x, y: x["limit"] - y)
    claim, grid = Property(subject, objective), subject.grid
    record = {"kind": case.trap or case.dtype.name, "claims": _BOXES, "proved": 0}
    try:
        problem = claim.problem()
    except Unsupported:
        return record

    def fails(seed, point):  # Of a box that has shrunk to one input.
        return any(claim.trial(seed, x) for x, _ in grid.readings(seed, point))

    search = _Unrefuting(problem, np.arange(2 * _BOXES), (grid.low, grid.high), fails)
    search.run(_STEPS)
    record["proved"] = sum(seed >= _BOXES for seed in search.proved)
    for seed in sorted(search.proved):
        box = seed % _BOXES
        x = {"at": [a[values[:, box].argmax(), box] for a in points], "limit": seeds["limit"][seed]}
        if not top[box] < x["limit"] and claim.trial(seed, x):
            record["false"] = f"{case.source}\n# {case.kind}, side {side}, fails at {x}"
    return record
