"""Widens a box until the proof of finiteness is about to fail, and attacks the widest one."""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.soundness import programs
from jfuzz import domains, objectives
from jfuzz._bounds.finiteness import Finiteness
from jfuzz._bounds.floats import ranges
from jfuzz._bounds.subject import Property, Subject
from jfuzz._frontends.target import Target

_HALVINGS, _POINTS = 5, 2048
_SHARE_OF_GRADIENTS = 0.3
_ALONE = 200  # Points that also run alone, since a loop may not fuse multiply-adds as that does.


def _family(rng, dtype):
    """A box for each `t` from 0 to 1, from a narrow one to one that reaches an end of the dtype."""
    limits = jnp.finfo(dtype)
    most, least = float(limits.max), float(limits.tiny) / 4
    centre = rng.choice([1.0, 1.0, 0.5, 0.9, 3.0, 0.01])

    def up(t):
        return centre * (most / centre) ** t

    def down(t):
        return centre * (least / centre) ** t

    return rng.choice(
        [
            lambda t: (centre, up(t)),
            lambda t: (down(t), centre),
            lambda t: (down(t), up(t)),
            lambda t: (0.0, up(t)),
            lambda t: (-up(t), up(t)),
            lambda t: (-up(t), -down(t)),
        ]
    )


def _widest(case, objective, rng):
    seeds = [a[None] for a in case.seed]
    subject = Subject(Target.of(case.fn, None, False), [], seeds, domains.from_seeds())
    prover, most = Finiteness(Property(subject, objective)), float(jnp.finfo(case.dtype).max)

    def proved(ends):
        box = np.float64(np.clip(ends, -most, most).astype(case.dtype))
        both = (
            [np.full(a.shape, e) for e in box] if a.dtype == case.dtype else [1.0 * a] * 2
            for a in case.seed
        )
        with np.errstate(all="ignore"):
            leaves = [ranges.enclosing(*np.float64(e), a.dtype) for e, a in zip(both, case.seed)]
        return None if prover.doubt(leaves) else box

    for _ in range(3):
        family, good, bad = _family(rng, case.dtype), 0.001, 1.0
        if (box := proved(family(good))) is not None:
            if (whole := proved(family(bad))) is not None:
                return whole
            for _ in range(_HALVINGS):
                if (wider := proved(family(middle := (good + bad) / 2))) is None:
                    bad = middle
                else:
                    box, good = wider, middle
            return box
    return None


def _points(case, low, high, rng):
    """Every input if it has 16 bits. Otherwise ends, and values of every size between them."""
    bits = np.dtype(f"u{case.dtype.itemsize}")
    with np.errstate(all="ignore"):
        if bits.itemsize == 2:
            pool = np.arange(2**16, dtype=bits).view(case.dtype)
        else:
            pool = rng.integers(0, 2**32, 2**16, bits).view(case.dtype)
            pool = np.append(pool, np.float32(low + (high - low) * rng.random(4096)))
        pool = pool[(low <= np.float64(pool)) & (np.float64(pool) <= high)]
    if case.kind == "scalar" and bits.itemsize == 2:
        return [pool]
    ends = np.clip([low, high, high, 0, 1], low, high).astype(case.dtype)
    share = rng.choice([0, 0.5, 0.9, 1], _POINTS)

    def leaf(a):
        shape = (_POINTS, *a.shape)
        if a.dtype != case.dtype:
            return np.broadcast_to(a, shape)
        values = np.where(
            rng.random(shape).T < share, rng.choice(ends, shape).T, rng.choice(pool, shape).T
        ).T
        values[::4] = rng.choice(pool, _POINTS // 4).reshape(-1, *(1,) * a.ndim)  # All alike.
        values[: len(ends)] = ends.reshape(-1, *(1,) * a.ndim)
        return values

    return [*map(leaf, case.seed)]


def _is_finite(outputs, rows):
    floats = [np.float32(y).reshape(rows, -1) for y in outputs if y.dtype != jax.dtypes.float0]
    return np.isfinite(np.concatenate(floats, 1)).all(1)


def trial(number):
    rng = random.Random(number)
    gradient = rng.random() < _SHARE_OF_GRADIENTS
    case = programs.sample(number, gradient=gradient)
    objective = objectives.non_finite_grad() if gradient else objectives.non_finite()
    kind = case.trap or case.dtype.name + (" gradient" if gradient else "")
    record = {"kind": kind, "claims": 1, "proved": 0}
    if (box := _widest(case, objective, rng)) is None:
        return record

    def total(x):
        return sum((sums := [y.sum() for y in case.fn(x)])[1:], sums[0])

    def slopes(x):
        found = jax.grad(total, allow_int=True)(x)
        return [g for g in found if g.dtype != jax.dtypes.float0]

    fn = slopes if gradient else case.fn
    points = _points(case, *box, np.random.default_rng(number))
    # A loop's body is rewritten as the function alone would be, which `vmap` would not be.
    fenced = lambda x: lax.optimization_barrier(fn(lax.optimization_barrier(x)))
    finite = _is_finite(jax.jit(lambda xs: lax.map(fenced, xs))(points), len(points[0]))
    rows = np.flatnonzero(~finite)[:8].tolist()
    rows += np.linspace(0, len(finite) - 1, _ALONE, dtype=int).tolist()
    alone = jax.jit(fn)
    passes = {n: bool(_is_finite(alone([a[n] for a in points]), 1)[0]) for n in rows}
    record |= {"proved": 1, "exhaustive": case.kind == "scalar" and case.dtype.itemsize == 2}
    if any(passed != finite[n] for n, passed in passes.items()):
        record["loop differs"] = True
    if failing := [n for n, passed in passes.items() if not passed]:
        witness = [np.float64(a[failing[0]]).tolist() for a in points]
        record["false"] = f"{case.source}\n# {case.kind}, proved on {box}, fails at {witness}"
    return record
