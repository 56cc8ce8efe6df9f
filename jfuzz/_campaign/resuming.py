"""What a saved campaign needs to go on: proof that it is the same search, and its state."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jfuzz._campaign.collecting import Collector
from jfuzz._core.types import InputError, is_float, is_key
from jfuzz._engine import goals
from jfuzz._engine.loop import State, streams
from jfuzz._jaxpr.program import Program

_SAMPLED_OUTPUTS = 64
_ROWS = re.compile(r"^(\.(?:lanes|streams|suspects\.code)\S* \w+\[)\d+")
_NAMES = {
    "seeds": "other seeds",
    "params": "other params",
    "domain": "another domain",
    "objectives": "another objective",
    "program": "another function, property or reference",
}


def _raw(a: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(a) if is_key(a) else a)


def digest(arrays: Iterable[Any], text: str = "") -> str:
    sha = hashlib.sha256(text.encode())
    for array in map(_raw, arrays):
        sha.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return sha.hexdigest()


def _outline(program: Program) -> str:
    """The operations and their wiring, without lines, so that moving code about is no change."""
    numbers = {value: n for n, value in enumerate(program.inputs)}
    lines = []
    for node in program.nodes:
        wires = [numbers.setdefault(v, len(numbers)) for v in (*node.inputs, *node.outputs)]
        plain = {
            k: v
            for k, v in node.params.items()
            if isinstance(v, int | float | str | tuple | np.dtype)
        }
        options = sorted(
            (k, str(v)) for k, v in plain.items() if not node.bodies and " at 0x" not in str(v)
        )
        lines += [
            f"{node.name}{wires}{options}{node.params.get('length')}{node.params.get('reverse')}",
            *map(_outline, node.bodies),
        ]
    return "\n".join([*lines, str([numbers.get(v) for v in program.outputs])])


def identity(collector: Collector) -> dict[str, Any]:
    engine, casebook = collector.engine, collector.casebook
    seed = jax.tree.map(lambda a: a[0], collector.seeds)
    confirmer, outputs = casebook.examiner.confirmer, []
    if confirmer.ends(casebook.arrays, seed):
        leaves = jax.tree.leaves(confirmer.output(casebook.arrays, seed))
        outputs = [
            repr(float(v)) for a in leaves if is_float(a) for v in np.ravel(a)[:_SAMPLED_OUTPUTS]
        ]
    probe = engine.probe
    program = probe.full_program.keeping(
        [probe.failed_value, *jax.tree.leaves(probe.output_values)]
    )
    return {
        "seeds": digest(jax.tree.leaves(collector.seeds)),
        "params": digest(casebook.arrays),
        "domain": digest(jax.tree.leaves(collector.regions), repr(collector.domain)),
        "objectives": [objective.name for objective in engine.objectives],
        "program": digest(program.constants(), _outline(program)),
        "tracer": f"1 jax {jax.__version__}",  # Raise the number when objectives trace differently.
        "outputs": outputs,
    }


def require_same(saved: dict[str, Any], now: dict[str, Any], path: Any) -> None:
    differing = [name for name in _NAMES if saved.get(name) != now[name]]
    if "program" in differing and saved.get("tracer") != now["tracer"]:
        # Other versions trace the same function differently, so its outputs must do.
        old, new = (np.array(identity.get("outputs", []), float) for identity in (saved, now))
        if old.shape == new.shape and np.allclose(old, new, 1e-2, 1e-5, equal_nan=True):
            differing.remove("program")
    if differing:
        raise InputError(
            f"The campaign in {path} was run with {_NAMES[differing[0]]}, so it can't be resumed "
            "with these arguments. Use the same ones, start a new campaign, or check its findings "
            "against the new code with jfuzz.replay."
        )


def layout(collector: Collector, state: State) -> list[str]:
    leaves = jax.tree.flatten_with_path(changing(state))[0]
    shapes = [f"{jax.tree_util.keystr(path)} {a.dtype}{list(a.shape)}" for path, a in leaves]
    return [collector.engine.strategy.name, *shapes]


def fits(saved: list[str], now: list[str]) -> bool:
    """Whether two layouts differ in nothing but their numbers of lanes and of padding rows."""
    return [_ROWS.sub(r"\1", line) for line in saved] == [_ROWS.sub(r"\1", line) for line in now]


def changing(state: State) -> State:
    return state._replace(inputs=None, regions=None, baselines=None)  # type: ignore[arg-type]


def restored(fresh: State, arrays: list[np.ndarray]) -> tuple[State, int]:
    """The saved state in the shapes of `fresh`, and the executions that its steps don't count."""
    saved = jax.tree.unflatten(jax.tree.structure(changing(fresh)), arrays)
    codes = jax.tree.map(
        lambda a, b: np.resize(a, b.shape), saved.suspects.code, fresh.suspects.code
    )
    saved = saved._replace(suspects=saved.suspects._replace(code=codes))
    old, new = len(saved.streams[0]), len(fresh.streams[0])
    left_over = int(saved.step) * old % new
    saved = saved if old == new else _with_lanes_of(fresh, saved, old, new)
    seeds = {"inputs": fresh.inputs, "regions": fresh.regions, "baselines": fresh.baselines}
    return saved._replace(**seeds), left_over


def _with_lanes_of(fresh: State, saved: State, old: int, new: int) -> State:
    """All that was learnt stays, and steps are counted anew for batches of `new` lanes."""

    def recounted(steps: Any, lanes: Any = 0) -> Any:
        return np.array(np.divmod(np.int64(steps) * old + lanes, new), np.int32)

    label, step = saved.suspects.label.copy(), recounted(saved.step)[0]
    label[:, 2:] = recounted(label[:, 2], label[:, 3]).T
    key = saved.key + np.array([saved.step, new], np.uint32)  # Step numbers may repeat.
    if saved.corpus:
        saved = saved._replace(corpus=saved.corpus._replace(step=recounted(saved.corpus.step)[0]))
    if saved.goals:
        rows = np.arange(goals.HISTORY)
        source = np.clip(rows + round(2 * math.log2(new / old)), 0, rows[-1])
        history = np.minimum.accumulate(saved.goals.history)[source]
        history[rows > 2 * math.log2(max(step, 1))] = np.inf
        saved = saved._replace(goals=saved.goals._replace(history=history))
    return saved._replace(
        key=key,
        step=step,
        streams=streams(key, step, new),
        lanes=fresh.lanes,
        suspects=saved.suspects._replace(label=label),
    )
