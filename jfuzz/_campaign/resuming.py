"""What a saved campaign needs to go on: proof that it is the same search, and its state."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jfuzz._campaign import upgrading
from jfuzz._campaign.collecting import Collector
from jfuzz._campaign.timeline import Timeline
from jfuzz._core.types import InputError, PyTree, is_float, is_key, take
from jfuzz._engine.state import State
from jfuzz._frontends.target import is_array
from jfuzz._jaxpr.program import Program

_SAMPLED_SEEDS, _SAMPLED_OUTPUTS = 16, 64
_TOLERANCE = 1e-2, 1e-5  # Relative and absolute, for other hardware and its coarser products.
_NAMES = {
    "seeds": "other seeds (drawn ones change with the key)",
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


def program_digest(program: Program) -> str:
    return digest(program.constants(), _outline(program))


def identity(collector: Collector) -> dict[str, Any]:
    engine, log, probe = collector.engine, collector.log, collector.engine.probe
    judged = [probe.values.failed, *jax.tree.leaves(probe.values.output)]
    program = probe.full_program.keeping(judged)
    target = collector.compiled.motion.target
    params = target.structure and target.params(log.arrays)
    rows = np.unique(np.linspace(0, len(collector.failed_at_start) - 1, _SAMPLED_SEEDS).astype(int))
    outputs = [_output(collector, take(collector.examples, row)) for row in rows]
    return {
        "seeds": digest(jax.tree.leaves(collector.examples)),
        "params": digest(filter(is_array, jax.tree.leaves(params))),
        "domain": digest(jax.tree.leaves(collector.regions), repr(collector.domain)),
        "objectives": [objective.name for objective in engine.objectives],
        "program": program_digest(program),
        "tracer": f"3 jax {jax.__version__}",  # Raise the number when objectives trace differently.
        "outputs": [
            repr(float(v)) for a in outputs[0] if is_float(a) for v in a[:_SAMPLED_OUTPUTS]
        ],
        "sampled_outputs": [repr(v) for leaves in outputs for a in leaves for v in _sample(a)],
    }


def _output(collector: Collector, seed: PyTree) -> list[np.ndarray]:
    confirmer, arrays = collector.log.examiner.confirmer(seed), collector.log.arrays
    output = confirmer.output(arrays, seed) if confirmer.ends(arrays, seed) else None
    return [_raw(leaf).ravel() for leaf in jax.tree.leaves(output)]


def _sample(values: np.ndarray) -> list[float]:
    """Elements from all over, and the mean size, which shows a change in any of the others."""
    wide = np.abs(values) if np.iscomplexobj(values) else values.astype(np.float64)
    spread = wide[:: max(len(wide) // _SAMPLED_OUTPUTS, 1)]
    return [*spread.tolist(), float(np.abs(wide).sum() / max(len(wide), 1))]


def require_same(saved: dict[str, Any], now: dict[str, Any], path: Any) -> None:
    differing = [name for name in _NAMES if saved.get(name) != now[name]]
    # Outputs tell what the program can't: a changed callback, or nothing changed but the version.
    kind = "sampled_outputs" if "sampled_outputs" in saved else "outputs"
    old, new = (np.array(identity.get(kind, []), float) for identity in (saved, now))
    if old.shape != new.shape or not np.allclose(old, new, *_TOLERANCE, equal_nan=True):
        differing.append("program")
    elif "program" in differing and saved.get("tracer") != now["tracer"]:
        differing.remove("program")
    if differing:
        raise InputError(
            f"The campaign in {path} was run with {_NAMES[differing[0]]}, so it can't be resumed "
            "with these arguments. Use the same ones, start a new campaign, or check its findings "
            "against the new code with jfuzz.replay."
        )


def changing(state: State) -> State:
    return state._replace(inputs=None, regions=None, baselines=None)  # type: ignore[arg-type]


def checkpoint(
    collector: Collector, state: State, archived: list[np.ndarray]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The counters and the arrays that `restored` takes."""
    log, leaves = collector.log, jax.tree.leaves_with_path(state)
    parts = {"state": [a for _, a in leaves], "archive": archived}
    shapes = [f"{jax.tree_util.keystr(path)} {a.dtype}{list(a.shape)}" for path, a in leaves]
    meta = {
        "layout": [collector.engine.strategy.name, *shapes],
        "timeline": collector.timeline.stages,
        "sweeps": [collector.timeline.swept, collector.timeline.sweeps_until],
        "unconfirmed": log.unconfirmed,
        "doubted": list(log.doubted),
        "confirmed": list(log.confirmed),
        "counts": {name: len(arrays) for name, arrays in parts.items()},
    }
    return meta, {f"{name}.{n}": a for name, arrays in parts.items() for n, a in enumerate(arrays)}


def restored(
    collector: Collector, fresh: State, meta: dict[str, Any], arrays: dict[str, np.ndarray]
) -> tuple[State, list[np.ndarray]] | None:
    """The saved state and archive, if they fit this search. The collector takes the counters."""
    strategy, *lines = meta["layout"]
    nested: dict[str, Any] = {}
    for number, line in enumerate(lines):
        if line.startswith(".streams"):  # Only the first release kept these.
            continue
        *parents, name = line.split()[0].split(".")[1:]
        node = functools.reduce(lambda node, key: node.setdefault(key, {}), parents, nested)
        node[name] = np.array(arrays[f"state.{number}"])
    width = fresh.corpus.coverage.shape[1] if fresh.corpus else None
    saved = upgrading.from_nested(nested)
    state = upgrading.fitted(saved, collector.engine.setup, width)
    state = state._replace(attacks=fresh.attacks and (state.attacks or fresh.attacks))
    # A mesh pads these rows.
    codes = jax.tree.map(lambda a, b: a[: len(b)], state.suspects.code, fresh.suspects.code)
    state = state._replace(suspects=state.suspects._replace(code=codes))
    if strategy != collector.engine.strategy.name or _shapes(state) != _shapes(fresh):
        return None

    log, first_release = collector.log, [[0, meta.get("earlier_executions"), state.width]]
    collector.timeline = Timeline(meta.get("timeline", first_release), *meta.get("sweeps", ()))
    log.unconfirmed = meta["unconfirmed"]
    log.doubted = {tuple(kind): [] for kind in meta.get("doubted", [])}
    log.confirmed = set(map(tuple, meta.get("confirmed", [])))
    archived = [arrays[f"archive.{n}"] for n in range(meta["counts"]["archive"])]
    state = state._replace(inputs=fresh.inputs, regions=fresh.regions, baselines=fresh.baselines)
    return state, archived if state.corpus is saved.corpus else []


def _shapes(state: State) -> PyTree:
    """Of all but the number of lanes, which may change."""
    return jax.tree.map(lambda a: (a.shape, a.dtype), changing(state).with_width(1))
