"""Plants an unsound rule in the prover, and counts the networks until one gives a false proof.

python -m benchmarks.soundness.planted [--networks N] [PLANT ...]
"""

import argparse
import contextlib
from unittest import mock

import numpy as np

from benchmarks import common
from benchmarks.soundness import networks
from jfuzz._bounds.reals import balls, branching, linear, nonlinear, problem, segments
from jfuzz._bounds.reals.units import condensing, passes, tree


def _flat_chords(backward, net, lines, *rest):
    return backward(net, lines._replace(ceiling=0.9 * lines.ceiling), *rest)


def _steep_tilts(tilted, *args):
    return (found := tilted(*args))._replace(amount=3 * found.amount)


def _crossing_lines(curve_lines, *args):
    return curve_lines(*args) + np.array([0, 0.01, 0, -0.01])[:, None, None]


def _overtightened(assumes):
    def tighten(original, net, fast, part, level, *spread):
        yield from original(net, fast, part, level, *spread)
        if bool(spread) == assumes:
            rows = net.levels[level].rows
            part.high[rows] -= 0.3 * (part.high - part.low)[rows]

    return tighten


def _lost_side(of_kinks):
    def split(original, net, both, chosen, units, weights):
        sides = original(net, both, chosen, units, weights)
        lost = np.column_stack([0 * units, net.kinks[units] == of_kinks]).ravel()
        return passes.columns(sides, np.flatnonzero(lost == 0))

    return split


def _lenient_leaves(separate, slopes, offset):
    return separate(slopes, offset + 0.02 * np.abs(slopes).sum(1))


def _small_sources(open_, *args):
    kept, sides = open_(*args)
    return kept._replace(sizes=kept.sizes * kept.are_units), sides


def _small_balls(in_unit_ball, *args):
    gain, move = in_unit_ball(*args)
    return 1.02 * gain, move


def _near_misses(misses, own, *box):
    return misses(own._replace(scales=1.1 * own.scales), *box)


def _small_rests(between_lines, *args):
    return (form := between_lines(*args))._replace(rest=form.rest / 2)


def _wide_turns(turns, *args):
    return [line._replace(slopes=tuple(3 * s for s in line.slopes)) for line in turns(*args)]


# What is replaced, by what, and the kind of network that tries it.
PLANTS = {
    "chords": (passes, "backward", _flat_chords, "dense"),
    "tilts": (condensing.Hull, "tilted", _steep_tilts, "dense"),
    "tightening": (tree, "_tighten_level", _overtightened(False), "deep"),
    "assumptions": (tree, "_tighten_level", _overtightened(True), "deep"),
    "kink-splits": (tree, "_split", _lost_side(True), "dense"),
    "leaves": (tree, "_separate", _lenient_leaves, "dense"),
    "stuck": (branching.Search, "_queue", lambda *_: None, "dense"),
    "curve-lines": (passes, "_curve_lines", _crossing_lines, "sigmoid"),
    "curve-splits": (tree, "_split", _lost_side(False), "sigmoid"),
    "sources": (condensing, "_open", _small_sources, "products"),
    "balls": (balls, "_in_unit_ball", _small_balls, "few kinks"),
    "misses": (balls.Balls, "misses", _near_misses, "few kinks"),
    "sparse": (linear, "sparse_dot", lambda dot, *a: dot(*a[:3], 0.9 * a[3], a[4]), "sparse"),
    "forms": (segments, "_between_lines", _small_rests, "few kinks"),
    "turns": (nonlinear.Product, "turns", _wide_turns, "few products"),
}


@contextlib.contextmanager
def _planted(name):
    owner, attribute, wrong, _ = PLANTS[name]
    original = getattr(owner, attribute)
    caches = (problem.plan_for, segments._passes) if name in ("forms", "turns") else ()
    for cache in caches:  # These rules are compiled in.
        cache.cache_clear()
    with mock.patch.object(owner, attribute, lambda *args: wrong(original, *args)):
        yield
    for cache in caches:
        cache.cache_clear()


def first_catch(name, most):
    """How many networks it takes, or None if `most` are too few."""
    start, stride = [*networks.KINDS].index(PLANTS[name][3]), len(networks.KINDS)
    with _planted(name):
        caught = (n + 1 for n in range(most) if "false" in networks.trial(start + n * stride))
        return next(caught, None)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("plants", nargs="*", metavar="PLANT", help=", ".join(PLANTS))
    parser.add_argument("--networks", type=int, default=100)
    args = parser.parse_args(arguments)
    if unknown := set(args.plants) - set(PLANTS):
        parser.error(f"there is no plant {', '.join(sorted(unknown))}")
    rows = [(name, first_catch(name, args.networks) or "missed") for name in args.plants or PLANTS]
    common.print_table(("plant", "networks until a false proof"), rows)
    raise SystemExit(any(count == "missed" for _, count in rows))


if __name__ == "__main__":
    main()
