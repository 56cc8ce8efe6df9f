"""Asks small networks for a bound that their worst known input just breaks, and for one with room.

Only a sliver of the domain breaks the first, so a rule that cuts off too much soon proves it.
"""

import collections
import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import leaky_relu, relu, sigmoid

from benchmarks.soundness import milp
from jfuzz import domains, objectives
from jfuzz._bounds.reals.branching import Search
from jfuzz._bounds.reals.units import tree
from jfuzz._bounds.subject import Property, Subject
from jfuzz._core import compiling
from jfuzz._frontends.target import Target, arrays_of

EVENTS = "kink splits", "curve splits", "tightenings", "leaves", "stuck"
_STARTS, _DESCENT_STEPS = 64, 300
_ROOM = 0.05  # Of the fall from the centre to the worst input.
_TREE_STEPS = 150
_BOX_STEPS = {True: 12, False: 2}  # By whether inputs are few. With many, halving gains little.
# Networks this small would seldom take the ways that trees have for large ones.
_HURRIED = {"_FIRST_PARTS": 1, "_GROWTH": 256}
_PACES = {}, _HURRIED, {"_CHEAP_TIGHTENING": 0}, _HURRIED | {"_CHEAP_TIGHTENING": 0}


def dense(layer, x):
    return x @ layer[0] + layer[1]


def chain(*bends):
    def fn(layers, x):
        for layer, bend in zip(layers, bends):
            x = bend(dense(layer, x))
        return dense(layers[-1], x)

    return fn


def residual(layers, x):
    h = relu(dense(layers[0], x))
    return dense(layers[2], h + relu(dense(layers[1], h)) + relu(x[: len(h)]))


def pooled(layers, x):
    kernel, bias = layers[0][0][:4, :2].reshape(2, 2, 1, 2), layers[0][1][:2]
    numbers = "NHWC", "HWIO", "NHWC"
    h = lax.conv_general_dilated(
        x.reshape(1, 5, 5, 1), kernel, (1, 1), "VALID", None, None, numbers
    )
    h = lax.reduce_window(relu(2 * h + bias), -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return dense(layers[1], h.ravel())


def gated(h):
    return relu(h) * h[::-1]


# The function, its widths, and whether the claim is one clause of two atoms or two of one.
KINDS = {
    "dense": (chain(relu, relu), (20, 10, 10, 2), jnp.max),
    "rescaled": (chain(relu, relu), (20, 10, 10, 2), jnp.max),
    "deep": (chain(*[relu] * 4), (20, 10, 10, 10, 10, 2), jnp.min),
    "residual": (residual, (20, 10, 10, 2), jnp.min),
    "leaky": (chain(lambda h: leaky_relu(h, 0.2), jnp.abs), (20, 10, 10, 2), jnp.max),
    "pooled": (pooled, (25, 8, 2), jnp.min),
    "sigmoid": (chain(relu, lambda h: 4 * sigmoid(2 * h)), (20, 10, 3, 2), jnp.min),
    "tanh, sin": (chain(jnp.tanh, lambda h: jnp.sin(2 * h)), (20, 3, 3, 2), jnp.min),
    "products": (chain(lambda h: relu(h) + h * h[::-1] / 50, relu), (20, 10, 10, 2), jnp.max),
    "sparse": (chain(lambda h: relu(h / 3 + 0.1)), (96, 96, 2), jnp.min),
    "few kinks": (chain(relu, lambda h: jnp.maximum(h, h[::-1])), (3, 10, 10, 2), jnp.max),
    "few products": (chain(gated, jnp.tanh), (3, 4, 4, 2), jnp.min),
}


def _layers(rng, kind):
    """Those to prove, and the same function with weights that a solver can take."""
    widths = KINDS[kind][1]
    layers = [
        [rng.normal(0, (2 / a) ** 0.5, (a, b)), rng.normal(0, 0.2, b)]
        for a, b in zip(widths, widths[1:])
    ]
    if kind == "sparse":
        layers[0][0] *= 2 * (np.add.outer(*(rng.permutation(96) for _ in "ab")) % 96 < 3)
    plain = jax.tree.map(np.float32, layers)
    for before, after in zip(layers, layers[1:]) if kind == "rescaled" else ():
        scale = 2.0 ** rng.integers(-30, 31, len(before[1]))
        before[:], after[0] = (before[0] * scale, before[1] * scale), after[0] / scale[:, None]
    return jax.tree.map(np.float32, layers), plain


@functools.cache
def _descent(fn, join):
    def descend(layers, x, centre, low, high, radius):
        def step(number, state):
            x, drift, least, best = state
            x = jnp.clip(x, low, high) - centre
            x = centre + x * jnp.minimum(1, radius / jnp.linalg.norm(x))
            value, gradient = jax.value_and_grad(lambda x: join(fn(layers, x)))(x)
            drift = 0.8 * drift + gradient
            along = radius * drift / (jnp.linalg.norm(drift) + 1e-30)
            move = jnp.where(radius < jnp.inf, along, (high - low) * jnp.sign(drift))
            moved = x - move * 1e-3 ** (number / _DESCENT_STEPS)
            return moved, drift, jnp.fmin(value, least), jnp.where(value < least, x, best)

        return lax.fori_loop(0, _DESCENT_STEPS, step, (x, 0 * x, jnp.float32(np.inf), x))[2:]

    return compiling.jit(jax.vmap(descend, (None, 0, None, None, None, None)), compiling.BRISK)


def _worst(rng, kind, layers, centre, reach, is_ball):
    """An input of the domain, found without jfuzz."""
    fn, _, join = KINDS["dense" if kind == "rescaled" else kind]
    low, high = np.clip([np.float64(centre) - reach, np.float64(centre) + reach], -1, 1)
    if kind in ("dense", "rescaled") and not is_ball:
        point = milp.lowest(layers, np.eye(2), low, high)[1]
    else:
        starts = rng.uniform(low, high, (_STARTS, len(low)))
        args = map(np.float32, (starts, centre, low, high, reach if is_ball else np.inf))
        values, points = map(np.asarray, _descent(fn, join)(layers, *args))
        point = points[values.argmin()]
    move = np.clip(point, low, high) - centre
    point = np.float32(centre + move * (1 - 1e-5))  # So that it stays inside as a float32.
    assert np.linalg.norm(np.float64(point) - centre, 2 if is_ball else np.inf) <= reach
    return point


class _Unrefuting(Search):
    """No search for failures, which would hide a false proof."""

    def attack(self, *args):
        pass

    _probe = attack

    def decide(self):
        self.box_steps, most = collections.Counter(), _BOX_STEPS[self.problem.plan.few_inputs]
        while self.open_seeds and self.steps < _TREE_STEPS:
            self.run(most_steps=1)
            self.drop([seed for seed, steps in self.box_steps.items() if steps >= most])

    def _step(self, boxes, *args):
        self.box_steps.update(set(boxes.seed.tolist()))
        super()._step(boxes, *args)


@contextlib.contextmanager
def _counted(events):
    """Counts what the trees do, to show that they reach every rule."""

    def watch(owner, name, counts):
        def watched(*args):
            events.update(counts(*args))
            return original(*args)

        original = getattr(owner, name)
        return mock.patch.object(owner, name, watched)

    def splits(net, parts, chosen, units, weights):
        return np.where(net.kinks[units], "kink splits", "curve splits").tolist()

    with (
        watch(tree, "_split", splits),
        watch(tree, "_tighten_level", lambda *args: ["tightenings"] * (len(args) > 4)),
        watch(tree, "_solve_leaf", lambda *_: ["leaves"]),
        watch(Search, "_queue", lambda _, box, clauses: ["stuck"] * bool(len(clauses))),
    ):
        yield


@np.errstate(all="ignore")
def trial(number):
    rng, (lap, place) = np.random.default_rng(number), divmod(number, len(KINDS))
    kind, is_ball = [*KINDS][place], lap % 3 == 2
    (network, widths, join), (layers, plain) = KINDS[kind], _layers(rng, kind)

    def fn(layers, x):
        return network(layers, x["at"])

    centre = np.float32(rng.uniform(-0.9, 0.9, widths[0]))
    reach = float(rng.choice([0.1, 0.25, 0.5]) * (3 if is_ball or widths[0] < 16 else 1))
    worst = _worst(rng, kind, plain, centre, reach, is_ball)
    value = compiling.jit(lambda layers, x: join(network(layers, x)), compiling.HASTY)
    least, middle = (float(value(layers, x)) for x in (worst, centre))
    size = abs(least) + abs(middle)
    limits = np.float32([least + 1e-6 * size, least - _ROOM * abs(middle - least) - 1e-4 * size])

    seeds = {"at": np.stack([centre, centre]), "limit": limits}
    ball = domains.ball(reach, norm=2 if is_ball else "inf", within=(-1, 1))
    domain = {"at": ball, "limit": domains.fixed()}
    objective = objectives.violates(lambda x, y: join(y) - x["limit"])
    subject = Subject(Target.of(fn, layers, False), arrays_of(layers), seeds, domain)
    claim, grid, events = Property(subject, objective), subject.grid, collections.Counter()
    search = _Unrefuting(claim.problem(), np.arange(2), (grid.low, grid.high), lambda *_: True)
    with _counted(events), mock.patch.dict(vars(tree), _PACES[lap % len(_PACES)]):
        search.decide()
    record = {"kind": kind + ", L2" * is_ball, "claims": 1, "proved": int(1 in search.proved)}
    if 0 in search.proved and claim.trial(0, {"at": worst, "limit": limits[0]}):
        record["false"] = f"{record['kind']}: {least} is below {limits[0]} at {worst.tolist()}"
    return record | events
