"""The schedule of guided search. Each lane is a follower, an explorer or a walker.

A follower mutates a goal's champion once, and an explorer a seed, unless it draws
uniformly. A walker descends one margin until it stalls. If it crosses the margin without a
failure, it holds it and takes on another, which is how conjunctions are found.

The shares below were tuned on the fault suite, and `benchmarks/ablation.py` measures their worth.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import numpy as np

from jfuzz._core.arrays import along, either
from jfuzz._core.codes import Points
from jfuzz._core.types import Array, choose, namespace, take
from jfuzz._engine import attacks, walkers
from jfuzz._engine.goals import Aim, Goals
from jfuzz._engine.lane import ANYWHERE, UNCHANGED, BuiltInSchedule, Lane, Plan, Standing

FOLLOWERS = 0.25  # Of the lanes.
# These pairs go from the first step to `_LATE_STEP`: a fault still unfound may have no margin.
EXPLORERS = 0.15, 0.5  # Of the lanes.
_UNIFORM_DRAWS = 0.2, 0.8  # Of the explorers.
_LATE_STEP = 16_000

IDLE_SCALE = 200.0  # Executions without progress that halve a goal's share.
_CROSSED_WEIGHT = 0.3  # A goal that was crossed without a failure is probably harmless alone.
_FEW_HITS = 10  # Goals that were crossed fewer times than this count as equally rare.

FROM_CROSSED = 0.25  # New walks that start where a rare goal is crossed, and hold it.
_FROM_CHAMPION = 0.1  # Few, since a champion is often stuck in a local minimum.
_FROM_CORPUS = 0.5  # Of the other starts. The rest are seeds.
CHAINS = 0.8  # Walkers that have arrived and go on to another aim.
_UNMOVED = 0.5  # New walks that read the slope where they start, with no mutation first.

_FIRST_STEP_SIZES = 0.03, 0.7  # Of each element's range.
_PATIENCE = 8.0, 16.0  # Steps without progress. The upper end grows with the root of the steps,
_PATIENCE_GROWTH = 4.0  # since the faults that remain need longer walks.
_THROUGH = 0.85  # Walks that look through rounding. The others see the true, often flat, slope.
GRADIENT_STEPS = 0.85  # Of the steps of a walker that has a slope.
MIXED_STEPS = 32  # After these, the mutators take turns, since each one in a step has a fixed cost.

_CANDIDATES = 3  # Elements drawn, of which the aim takes the least often crossed.
_ONE_ELEMENT = 0.8, 0.4  # Aims narrowed to it, once some element was crossed and before.
_ONE_LINE = 0.3  # Aims at all of one row, and as many at all of one column.
_EDGES = 0.25  # Aims at exactly 0 of a margin that was crossed, where ties and kinks lie.

# With `per_seed`, most lanes attack. Their share falls by half the way once each seed has had
# `_EXPERIENCE` executions, since a seed that still stands may need more than a gradient.
_ATTACKERS, _EXPERIENCE = (0.95, 0.4), 1000.0
_ATTACK_STEPS = 10, 40  # A seed's first attack, which each later one outdoes by as much; the most.
_BLURS = 0.1, 1.0
_DIRECT_ATTACKS = 0.2  # After the first, those that take Newton's steps from the start.
_NARROW_ATTACKS = 0.2  # After the first, those at a single margin: the least may be a dead end.

# For a text under a margin of the user's. Its slopes are rough, so most lanes edit the champions.
# These triples are for the start, which draws uniformly to find the best basins; for the middle,
# which tries many of them briefly; and for a search that is late, and so must climb further.
_TEXT_EXECUTIONS = 0, 768, 30_000
_TEXT_EXPLORERS = 0.7, 0.3, 0.15
_TEXT_SHARPNESS = 3, 3, 1  # The power by which closeness and recent progress rank the margins.
_TEXT_WALKERS = 0.125  # Of the lanes. They do the work where the model is smooth.
_CLOSEST_TEXTS = 0.85  # Of the goals, those drawn by that rank.
_TEXT_DRAWS, _TEXTS_FROM_CHAMPION = 0.9, 0.6


# A text that is the best of its neighbours is often far from failing. It is given up after so many
# idle executions, and this share of all so far.
_RETIREMENT = 150.0, 0.025

_ADMITS_EVERY = 8  # Steps. Walks only restart from the corpus, so a sample is enough to fill it.


class _Shares(NamedTuple):
    followers: Array
    explorers: Array
    uniform_draws: Array
    from_champion: float
    goals: Array  # The weight of each.


class _Walk(NamedTuple):
    """The habits of a new walker."""

    aims: Aim
    step_size: Array
    patience: Array
    through: Array
    attacks: Array
    blur: Array


def _plan(lane: Lane, uses_corpus: bool) -> Plan:
    assert lane.guidance
    noise, xp, (old, goals, table, *_) = lane.noise, lane.noise.xp, lane.guidance
    place = (lane.number.astype(np.float32) + 0.5) / lane.batch_size
    attackers = _attackers(lane)
    attacker, place = place > 1 - attackers, place / (1 - attackers)
    shares = _text_shares(lane) if _climbs_text(lane) else _usual_shares(lane)
    follower, walks = place < shares.followers, place >= shares.followers + shares.explorers

    goal = noise.weighted("goal", shares.goals)
    rarity = table.weights * (goals.hits > 0) / xp.sqrt(goals.hits + _FEW_HITS)
    crossed, source = noise.weighted("crossed", rarity), noise.uniform("source")
    from_crossed = walks & (source < FROM_CROSSED) & (goals.hits[crossed] > 0)
    from_champion = follower | (walks & (source > 1 - shares.from_champion))
    from_champion = from_crossed | (from_champion & (goals.distance[goal] < np.inf))
    draws = ~follower & ~walks & (source < shares.uniform_draws)

    alive = walks & (old.patience >= 0) & lane.seeds.is_open[old.point.seed_index]
    arrived = walkers.arrived(old)
    chains = alive & arrived & ~attacker & noise.chance("chain", CHAINS)
    goes_on = alive & ~arrived & (old.stalled <= old.patience)
    stays = walks & ~goes_on & (chains | from_crossed | noise.chance("stay", _UNMOVED))

    kept = (xp.where(chains[:, None], a[:, 1:], -1) for a in old.aims[:3])
    held = Aim._make([*kept, xp.zeros_like(old.aims.edge[:, 1:])])
    holds_crossed = (from_crossed & ~chains)[:, None] & (
        np.arange(2, walkers.AIMS + 1) == walkers.AIMS
    )[None]
    held = held._replace(goal=xp.where(holds_crossed, crossed[:, None], held.goal))
    most_patience = _PATIENCE[1] + _PATIENCE_GROWTH * xp.sqrt(lane.step.astype(np.float32))
    walk = _Walk(
        aims=_then(held, _aim(lane, goal)),
        step_size=noise.log_uniform("step size", *_FIRST_STEP_SIZES),
        patience=noise.log_uniform("patience", _PATIENCE[0], most_patience).astype(np.int32),
        through=noise.chance("through", _THROUGH),
        attacks=np.False_,
        blur=np.float32(0),
    )
    champion = xp.where(from_crossed, crossed, goal)
    from_champion &= lane.seeds.is_open[goals.champion.seed_index[champion]]
    point = _entry_or_seed(lane) if uses_corpus else lane.seed()
    point = choose(from_champion, take(goals.champion, champion), point)
    start = point, walk, stays, draws
    if lane.guidance.attacks:
        *attack, is_first = _attack(lane)
        start = choose(attacker, (*attack, ~goes_on & is_first, ~goes_on), start)
    point, walk, stays, draws = start

    walker = walkers.restarted(old, ~goes_on, **walk._asdict())
    walker = walker._replace(point=choose(goes_on | chains, old.point, point))
    mutator = xp.where(stays, UNCHANGED, xp.where(draws, ANYWHERE, _mutator(lane, walker)))
    return Plan(walker.point, mutator, walker)


def _usual_shares(lane: Lane) -> _Shares:
    assert lane.guidance
    _, goals, table, *_ = lane.guidance
    lateness = lane.noise.xp.minimum(lane.step.astype(np.float32) / _LATE_STEP, 1)
    weights = table.weights * either(goals.hits > 0, _CROSSED_WEIGHT, 1)
    explorers, draws = (_between(ends, lateness) for ends in (EXPLORERS, _UNIFORM_DRAWS))
    weights /= 1 + goals.idle / IDLE_SCALE
    return _Shares(FOLLOWERS, explorers, draws, _FROM_CHAMPION, weights)


def _climbs_text(lane: Lane) -> bool:
    assert lane.guidance
    return bool(
        lane.layout.is_mostly_text and lane.guidance.table.own.any() and not lane.guidance.attacks
    )


def _text_shares(lane: Lane) -> _Shares:
    assert lane.guidance
    xp, (_, goals, table, *_) = lane.noise.xp, lane.guidance
    executions = lane.step.astype(np.float32) * lane.batch_size
    explorers, sharpness = (
        xp.interp(executions, np.array(_TEXT_EXECUTIONS), np.array(values)).astype(np.float32)
        for values in (_TEXT_EXPLORERS, _TEXT_SHARPNESS)
    )
    distance = xp.where(table.own & (goals.distance > 0), goals.distance, np.inf)
    cost = xp.minimum(distance, 1 / walkers.TINY) * (1 + goals.idle / IDLE_SCALE)
    closest, usual = table.own * (cost.min() / cost) ** sharpness, _usual_shares(lane).goals
    weights = _between((usual / usual.sum(), closest / closest.sum()), _CLOSEST_TEXTS)
    followers = 1 - _TEXT_WALKERS - explorers
    return _Shares(followers, explorers, _TEXT_DRAWS, _TEXTS_FROM_CHAMPION, weights)


def guided(uses_corpus: bool) -> BuiltInSchedule:
    """With `uses_corpus`, some walks start from corpus entries in place of seeds."""
    return BuiltInSchedule(
        functools.partial(_plan, uses_corpus=uses_corpus),
        is_guided=True,
        admits_every=_ADMITS_EVERY,
        stale=_stale_texts,
    )


def _stale_texts(goals: Goals, standing: Standing) -> Array | None:
    if not standing.layout.is_mostly_text:
        return None
    limit = _RETIREMENT[0] + _RETIREMENT[1] * standing.lanes * standing.step.astype(np.float32)
    return standing.table.own & (goals.idle > limit)


def _between(ends: tuple[Array, Array], share: Array) -> Array:
    return ends[0] + share * (ends[1] - ends[0])


def _then(held: Aim, own: Aim) -> Aim:
    join = namespace(own.goal).concatenate
    return jax.tree.map(lambda a, last: join([a, last[:, None]], 1), held, own)


def _attackers(lane: Lane) -> Array:
    if not (lane.guidance and lane.guidance.attacks):
        return np.float32(0)
    spent = lane.step.astype(np.float32) * (lane.batch_size / len(lane.seeds.order))
    return _between(_ATTACKERS, spent / (spent + _EXPERIENCE))


def _attack(lane: Lane) -> tuple[Points, _Walk, Array]:
    assert lane.guidance and lane.guidance.attacks
    noise, xp = lane.noise.within("attack"), lane.noise.xp
    table, record = lane.guidance.table, lane.guidance.attacks
    # Each lane draws from its own part of the weights, so that lanes take different seeds.
    turn = (lane.number + lane.step % lane.batch_size) % lane.batch_size
    share = (turn.astype(np.float32) + noise.uniform("seed")) / lane.batch_size
    seed = noise.at_share(share, attacks.weights(record, lane.seeds.is_open))
    earlier = record.count[seed]

    goal = noise.weighted("goal", xp.asarray(table.weights * table.own))
    is_narrow = noise.chance("narrow", _NARROW_ATTACKS) & (earlier > 0)
    row, column = (
        xp.where(is_narrow, noise.below(name, xp.asarray(sizes)[goal]), -1)
        for name, sizes in (("row", table.rows), ("column", table.columns))
    )
    held = take(walkers.no_aims(lane.batch_size), np.s_[:, 1:])
    steps = xp.minimum((earlier + 1) * _ATTACK_STEPS[0], _ATTACK_STEPS[1]).astype(np.int32)
    aims = _then(held, Aim(goal, row, column, xp.zeros_like(is_narrow)))
    is_direct = (earlier == 0) | noise.chance("direct", _DIRECT_ATTACKS)
    blur = xp.where(is_direct, 0, noise.log_uniform("blur", *_BLURS))
    walk = _Walk(aims, np.float32(1), steps, np.True_, np.True_, blur)
    return lane.home_of(seed), walk, earlier == 0


def _entry_or_seed(lane: Lane) -> Points:
    age = lane.noise.below("age", lane.corpus_size)
    from_corpus = lane.noise.chance("from corpus", _FROM_CORPUS)
    return lane.entry(lane.noise.xp.where(from_corpus, age, lane.corpus_size))


def _mutator(lane: Lane, walker: walkers.Walker) -> Array:
    assert lane.guidance
    noise, follows = lane.noise, np.array(lane.guidance.follows_gradient)
    descends = noise.chance("descends", GRADIENT_STEPS) | walker.attacks
    descends &= ((walker.steepness > 0) | walkers.has_swaps(walker)) & follows.any()

    def one_of(name: str, wanted: np.ndarray, turn: Array) -> Array:
        numbers = np.array(np.flatnonzero(wanted) if wanted.any() else [UNCHANGED], np.int32)
        turn = noise.xp.where(lane.step < MIXED_STEPS, noise.below(name, numbers.size), turn)
        turn = noise.xp.where(walker.attacks, walker.blur == 0, turn)
        return noise.xp.asarray(numbers)[turn % numbers.size]

    # By default the first is plain noise, which goes on paying when the tricks have all been tried.
    others_turn = lane.step % 2 * (1 + lane.step // 2 % max(int(np.sum(~follows)) - 1, 1))
    step, other = one_of("step", follows, lane.step), one_of("mutator", ~follows, others_turn)
    return noise.xp.where(descends, step, other)


def _aim(lane: Lane, goal: Array) -> Aim:
    """The whole goal, or the part of it around an element that was seldom crossed."""
    assert lane.guidance
    noise, xp, (_, goals, table, *_) = lane.noise, lane.noise.xp, lane.guidance
    start, rows, columns = (
        xp.asarray(a[table.hazard_of])[goal] for a in (table.starts, table.rows, table.columns)
    )
    elements = noise.below("elements", rows * columns, (_CANDIDATES,))
    rarest = goals.crossings[start[:, None] + elements].argmin(1)
    row, column = xp.divmod(along(elements, rarest[:, None])[:, 0], columns)
    kind, every, was_hit = noise.uniform("focus"), goal >= table.hazards, goals.hits[goal] > 0
    one = kind < either(was_hit, *_ONE_ELEMENT)
    return Aim(
        goal,
        xp.where(xp.where(every, kind < _ONE_LINE, one), row, -1),
        xp.where(xp.where(every, kind > 1 - _ONE_LINE, one), column, -1),
        ~every & was_hit & noise.chance("edge", _EDGES),
    )
