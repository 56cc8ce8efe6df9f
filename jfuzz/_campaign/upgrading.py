"""Fits a saved state, of this release or an earlier one, to the search as it is now.

Leaves are matched by their names. The counts, the suspects and the corpus always carry over. The
lanes and what was learnt about goals start afresh where their shapes have changed.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

import jax
import numpy as np

from jfuzz._core.codes import Code, Points, Region
from jfuzz._core.trees import plain_key
from jfuzz._core.types import Array, InputError, PyTree, namespace, take
from jfuzz._engine import goals, tokens, walkers
from jfuzz._engine.attacks import Attacks
from jfuzz._engine.corpus import Corpus
from jfuzz._engine.goals import Goals
from jfuzz._engine.lane import Seeds
from jfuzz._engine.state import Setup, State, Totals
from jfuzz._engine.suspects import Suspects

Nested = Mapping[str, PyTree]  # A state as dicts, the way Orbax restores it without a target.


def from_nested(saved: Nested) -> State:
    """The state, with its `inputs` and `baselines` still as they were given."""
    try:
        return _state(saved)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"This is not a saved Fuzzer state ({type(error).__name__}: {error}). Pass the part "
            'of the checkpoint that holds it, as in fuzzer.upgrade(restored["search"]).'
        ) from error


def _state(saved: Nested) -> State:
    own, corpus, learnt = saved["lanes"], saved.get("corpus"), saved.get("goals")
    lanes: walkers.Walker | Points = _points(own.get("point", own))
    if "point" in own:
        lanes = walkers.idle(_points(own["point"]))
        if {*own, "swaps"} == set(lanes._fields):
            codes = {name: _code(own[name]) for name in ("gradient", "momentum")}
            parts = {"point": lanes.point, "aims": goals.Aim(**own["aims"]), **codes}
            lanes = walkers.Walker(**{**own, **parts})
    if corpus:
        corpus = Corpus(**{**corpus, "points": _points(corpus["points"])})
    if learnt:
        learnt = Goals(_points(learnt["champion"]), *(learnt[name] for name in Goals._fields[1:]))
    # The first release didn't count these, so all that it ran count as tested.
    executions = saved["step"].astype(np.float32) * len(_points(own.get("point", own)).seed_index)
    tested = executions * np.ones(saved["failed_at_start"].shape[1], np.float32)
    regions: PyTree = saved.get("regions")
    return State(
        key=saved["key"],
        step=saved["step"],
        inputs=saved.get("inputs"),
        regions=regions and Region(*(_code(regions[name]) for name in Region._fields)),
        baselines=saved.get("baselines"),
        failed_at_start=saved["failed_at_start"],
        seeds=Seeds(**saved["seeds"]),
        fuel=saved["fuel"],
        lanes=lanes,
        goals=learnt,
        attacks=Attacks(**saved["attacks"]) if saved.get("attacks") else None,
        corpus=corpus,
        suspects=Suspects(**{**saved["suspects"], "code": _code(saved["suspects"]["code"])}),
        totals=Totals(**{"tested": tested, **saved["totals"]}),
        unusual=saved.get("unusual"),
    )


def _code(saved: Nested) -> Code:
    return Code(saved.get("floats"), saved.get("ints"))


def _points(saved: Nested) -> Points:
    return Points(_code(saved["code"]), saved["seed_index"], saved["ancestor"])


def restructured(saved: PyTree, like: PyTree) -> PyTree:
    """The leaves of nested dicts and lists, in the nodes of `like`."""
    if len({jax.tree.structure(saved), jax.tree.structure(like)}) == 1:
        return saved

    def leaf(path: jax.tree_util.KeyPath, _: Array) -> Array:
        node = saved
        for key in map(plain_key, path):
            node = node[key] if isinstance(node, list | tuple) or key in node else node[str(key)]
        return node

    return jax.tree.map_with_path(leaf, like)


def fitted(state: State, setup: Setup, coverage_width: int | None) -> State:
    """For a state from a release that watched other hazards."""
    if state.goals and setup.table:
        fresh = goals.start(setup.table, take(state.points, 0))
        idle = functools.partial(walkers.idle, state.points, setup.guides_tokens)
        if setup.guides_tokens and state.unusual is None:
            state = state._replace(unusual=tokens.no_unusual(state.step), lanes=idle())
        if jax.tree.map(np.shape, fresh) != jax.tree.map(np.shape, state.goals):
            state = state._replace(goals=fresh, lanes=idle())
    if state.corpus and coverage_width not in (None, state.corpus.coverage.shape[1]):
        # The entries stay. Their coverage is unknown, so they make no mutant less novel.
        shape = state.corpus.capacity, coverage_width
        unknown = namespace(state.step).full(shape, np.inf, np.float32)
        state = state._replace(corpus=state.corpus._replace(coverage=unknown))
    return state
