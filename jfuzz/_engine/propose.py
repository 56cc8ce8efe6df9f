"""The first part of a step: each lane gets a parent, and mutates it."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.arrays import settled
from jfuzz._core.codes import Code, Points, Region, clipped, region_of
from jfuzz._core.noise import Draws, HostNoise, Noise
from jfuzz._core.types import Array, InputError, namespace, take
from jfuzz._engine.lane import ANYWHERE, BuiltInSchedule, Guidance, Lane, Plan
from jfuzz._engine.mutation import BuiltInMutator, Mutation, Mutator, Vector
from jfuzz._engine.state import Setup, State
from jfuzz._engine.walkers import Walker

_FRESH_DRAW = BuiltInMutator(lambda mutation: mutation.everywhere(Vector.drawn))


class Proposal(NamedTuple):
    points: Points
    mutator: Array
    walker: Walker | None


def propose(setup: Setup, state: State) -> Proposal:
    noise = _noise(setup, state)
    plan = _plan(setup, state, noise)
    mutators = dict(enumerate(setup.strategy.mutators))
    mutators |= {ANYWHERE: _FRESH_DRAW} if setup.table else {}
    if isinstance(noise, HostNoise):
        code = _mutate_in_groups(setup, state, plan, mutators, noise)
    else:
        code = _mutate_all_ways(setup, state, plan, mutators, noise)
    points = setup.placement.by_lane(plan.parent._replace(code=code))
    return Proposal(points, plan.mutator, plan.walker)


def _noise(setup: Setup, state: State) -> Draws:
    if namespace(state.step) is np:
        generator = np.random.default_rng([*state.key.tolist(), int(state.step)])
        return HostNoise(generator, state.width)
    numbers = setup.placement.by_lane(jnp.arange(state.width, dtype=jnp.int32))
    return settled(Noise(*state.key).fold(state.step).fold(numbers), state.step < 0)


def _plan(setup: Setup, state: State, noise: Draws) -> Plan:
    strategy, guidance = setup.strategy, None
    if setup.table:
        learnt = state.lanes, state.goals, setup.table
        guidance = Guidance(*learnt, strategy.follows_gradient, state.attacks)  # type: ignore[arg-type]

    def schedule(number: Array, noise: Draws, previous: Points) -> Points | Plan:
        shared = setup.layout, state.regions, state.seeds, state.corpus, guidance
        plan = strategy.schedule(Lane(number, state.width, state.step, noise, previous, *shared))
        if not isinstance(plan, Points | Plan):
            raise InputError(
                "A schedule must return lane.seed(), lane.entry(age) or lane.previous."
            )
        return plan

    numbers = setup.placement.by_lane(noise.xp.arange(state.width, dtype=np.int32))
    takes_batches = isinstance(strategy.schedule, BuiltInSchedule)
    plan = (schedule if takes_batches else jax.vmap(schedule))(numbers, noise, state.points)
    if isinstance(plan, Plan):
        return plan
    return Plan(plan, noise.below("mutator", len(strategy.mutators)))


def _mutate_in_groups(
    setup: Setup, state: State, plan: Plan, mutators: dict[int, Mutator], noise: HostNoise
) -> Code:
    """On the host, each mutator runs on its own lanes only."""
    code = jax.tree.map(np.array, plan.parent.code)
    # Rows are dear to gather, and no built-in mutator reads these.
    bounds = state.regions._replace(home=None)
    walkers = plan.walker and plan.walker._replace(point=None)  # type: ignore[arg-type]
    for number, mutator in mutators.items():
        (rows,) = np.nonzero(plan.mutator == number)
        if not len(rows):
            continue
        own = HostNoise(noise.generator, len(rows))
        region = region_of(bounds, plan.parent.seed_index[rows])
        first_mate = int(noise.generator.integers(state.width - len(rows) + 1))
        mate = take(state.points.code, slice(first_mate, first_mate + len(rows)))
        follows_gradient = isinstance(mutator, BuiltInMutator) and mutator.follows_gradient
        walker = take(walkers, rows) if follows_gradient else None
        known = setup.layout, walker, state.unusual
        mutant = mutator(Mutation(take(code, rows), *region, mate, own, *known))
        for vector, new in zip(code, clipped(mutant, region)):
            if vector is not None:
                vector[rows] = new
    return code


def _mutate_all_ways(
    setup: Setup, state: State, plan: Plan, mutators: dict[int, Mutator], noise: Draws
) -> Code:
    """Under `jit`, every mutator runs on every lane, in one fused loop, and each lane keeps one."""
    parent, region = plan.parent.code, region_of(state.regions, plan.parent.seed_index)
    share = state.width // setup.placement.shares
    mate = setup.placement.take_nearby(state.points.code, noise.below("mate", share))
    known = setup.layout, plan.walker, state.unusual
    mutation = Mutation(parent, *region, mate, noise.within("mutation"), *known)
    code = parent
    for number, mutator in mutators.items():
        mutant = (
            mutator(mutation) if isinstance(mutator, BuiltInMutator) else _own(mutator, mutation)
        )
        chosen = (plan.mutator == number)[:, None] if len(mutators) > 1 else True
        code = jax.tree.map(lambda new, old, on=chosen: jnp.where(on, new, old), mutant, code)
    return clipped(code, region)


def _own(mutator: Mutator, lanes: Mutation) -> Code:
    """The user's mutator, on one lane at a time."""

    def mutate(
        parent: Code, region: Region, mate: Code, noise: Draws, walker: Walker | None
    ) -> Code:
        mutant = mutator(
            Mutation(parent, *region, mate, noise, lanes.layout, walker, lanes.unusual)
        )
        shapes = [jax.tree.map(jnp.shape, code) for code in (mutant, parent)]
        if not isinstance(mutant, Code) or shapes[0] != shapes[1]:
            raise InputError(
                f"A mutator must return a code shaped like mutation.code, {shapes[1]}, not "
                f"{shapes[0]}. Use mutation.code._replace(floats=...)."
            )
        return jax.tree.map(lambda new, old: new.astype(old.dtype), mutant, parent)

    region = (
        jax.tree.map(lambda a, like: jnp.broadcast_to(a, like.shape), end, lanes.code)
        for end in (lanes.low, lanes.high, lanes.home)
    )
    return jax.vmap(mutate)(lanes.code, Region(*region), lanes.mate, lanes.noise, lanes.walker)
