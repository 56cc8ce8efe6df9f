"""The coverage of a set of inputs, without fuzzing."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core import compiling, examples
from jfuzz._core.settings import own_settings
from jfuzz._core.types import Array, InputError, PyTree, Site, shapes_of, take
from jfuzz._core.values import counted
from jfuzz._engine.coverage import Observation
from jfuzz._frontends.target import Target, arrays_of
from jfuzz._jaxpr.analyses.activations import Network
from jfuzz.coverage import _criteria as known
from jfuzz.coverage._criteria import Criterion, Ranges

if TYPE_CHECKING:
    from jfuzz._results.report.outline import Outline

_BATCH = 64
_MOST_LISTED = 12


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The coverage of a set of inputs, as `measure` returns it.

    Attributes:
        inputs: How many inputs were measured.
        shares: For each criterion, the share of its cells that some input reached.
        ranges: For each layer, the least and the greatest activation of each unit.
        dead_units: For each layer, the units that had one value for every input.
        untaken_branches: The site of each `cond` or `where` with a branch that no input took,
            and that branch: 0 is false and 1 is true.
    """

    inputs: int
    shares: dict[str, float]
    ranges: Ranges
    dead_units: dict[str, np.ndarray]
    untaken_branches: list[tuple[Site, int]]

    def _outline(self) -> Outline:
        from jfuzz._results.report import outline

        layers = [
            f"{name}: {counted(len(low), 'unit')}, {len(self.dead_units[name])} dead"
            for name, (low, _) in self.ranges.items()
        ]
        branches = [f"branch {n} of {site}: {site.source}" for site, n in self.untaken_branches]
        rows = [
            outline.Row("covered", [f"{name}: {s:.1%}" for name, s in self.shares.items()]),
            outline.Row("layers", _first_few(layers)),
            outline.Row("untaken", _first_few(branches), is_code=True),
        ]
        headline = f"Coverage of {counted(self.inputs, 'input')}"
        return outline.Outline(headline, [], [row for row in rows if row.lines])

    def __repr__(self) -> str:
        from jfuzz._results.report import text

        return text.of_outline(self._outline())

    def _repr_html_(self) -> str:
        from jfuzz._results.report import html

        return html.of_outline(self._outline())


def _first_few(lines: list[str]) -> list[str]:
    more = len(lines) - _MOST_LISTED
    return lines[:_MOST_LISTED] + [f"and {more} more"] * (more > 0)


@own_settings()
def measure(
    fn: Callable[..., PyTree],
    inputs: PyTree,
    *,
    params: PyTree = None,
    batched: bool = False,
    criteria: Sequence[Criterion] | None = None,
    profile: Report | None = None,
) -> Report:
    """Runs `fn` on each of `inputs`, and reports what they reach. The arguments are as in `run`.

    Args:
        criteria: By default `neurons()` and `top_k()`, and with a `profile` also
            `multisection`, `boundary` and `strong_activation`.
        profile: The report of the training inputs, for the default criteria that need it.

    >>> weights = jnp.array([[1.0, -1.0]])
    >>> report = measure(lambda x: jax.nn.relu(x @ weights) @ weights.T, [[1.0], [2.0]])
    >>> report.dead_units["layer_0"].tolist()
    [1]
    """
    if criteria is None:
        profiled = known.multisection, known.boundary, known.strong_activation
        criteria = [known.neurons(), known.top_k(), *(c(profile) for c in profiled if profile)]
    if not isinstance(criteria, Sequence) or not all(isinstance(c, Criterion) for c in criteria):
        raise InputError("criteria must be a list such as [coverage.neurons(), coverage.top_k()].")
    target, arrays = Target.of(fn, params, batched), jax.device_put(arrays_of(params))
    inputs = examples.as_seeds(inputs, "inputs")
    target.output_shapes(shapes_of(arrays), shapes_of(inputs))
    network = Network(target, shapes_of(arrays), examples.one_example(inputs))

    def one(arrays: list[Array], x: PyTree) -> Any:
        units, taken = network.read(arrays, x)
        seen = Observation(x, None, None, lambda: dict(zip(network.names, units)))
        return units, taken, [criterion(seen) for criterion in criteria]

    @compiling.jit
    def batch(arrays: list[Array], xs: PyTree) -> Any:
        """What to take the greatest of, over the batches."""
        if network.unbatchable:
            units, taken, cells = jax.lax.map(lambda x: one(arrays, x), xs)
        else:
            units, taken, cells = jax.vmap(one, (None, 0))(arrays, xs)
        ends = [jnp.nanmax(jnp.stack([-a, a]), 1) for a in units]
        return ends, [a.any(0) for a in taken], [c.marked() for c in cells]

    count, total = examples.count(inputs), None
    for first in range(0, count, _BATCH):
        rows = (first + np.arange(min(_BATCH, count))) % count
        part = jax.device_get(batch(arrays, take(inputs, rows)))
        total = jax.tree.map(np.fmax, total or part, part)
    ends, taken, marks = total or ([], [], [])
    ranges = {name: (-low, high) for name, (low, high) in zip(network.names, ends)}
    return Report(
        inputs=count,
        shares={n: float(m.mean()) for n, m in zip(_distinct_names(criteria), marks)},
        ranges=ranges,
        dead_units={name: np.flatnonzero(low == high) for name, (low, high) in ranges.items()},
        untaken_branches=[
            (site, int(branch))
            for site, was_taken in zip(network.forks, taken)
            for branch in np.flatnonzero(~was_taken)
        ],
    )


def _distinct_names(criteria: Sequence[Criterion]) -> list[str]:
    names = [criterion.name for criterion in criteria]
    repeats = [names[: n + 1].count(name) for n, name in enumerate(names)]
    return [name + f" #{n}" * (n > 1) for name, n in zip(names, repeats)]
