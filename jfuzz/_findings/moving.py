"""With `params_domain`, the engine searches a `Joint`. All else sees params and an example."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import jax

from jfuzz._core import compiling, examples
from jfuzz._core.codes import Region
from jfuzz._core.types import Array, PyTree
from jfuzz._frontends.target import Target, arrays_of
from jfuzz.domains._derived import Scope
from jfuzz.domains._weights import Joint, Weights
from jfuzz.objectives._base import Objective


class FixedParams:
    """The params stay as they are, and the engine searches the example itself."""

    moves = False
    coarse_bytes = 0  # Of the params that move by rows and columns.

    def __init__(self, target: Target, objectives: Sequence[Objective], domain: PyTree) -> None:
        self.target, self.objectives = target, objectives
        self.searched_target, self.searched_objectives = target, objectives
        self.searched_domain = domain

    def joined(self, seeds: PyTree) -> PyTree:
        """The seeds, as the engine has them."""
        return seeds

    def example(self, searched: PyTree) -> PyTree:
        return searched

    def arrays(self, arrays: list[Array], searched: PyTree) -> list[Array]:
        """The params that go with it."""
        return arrays

    def params(self, arrays: list[Array]) -> PyTree:
        return self.target.params(arrays)

    def changes(self, arrays: list[Array], params: PyTree) -> tuple[str, ...]:
        """How a finding's `params` differ from the given `arrays`, in words."""
        return ()


class MovingParams(FixedParams):
    moves = True

    def __init__(self, still: FixedParams, weights: Weights) -> None:
        self.target, self.objectives, self.weights = still.target, still.objectives, weights
        self._moved = compiling.jit(weights.moved)
        self.coarse_bytes = sum(w.code.size * w.code.dtype.itemsize for w in weights.large)
        self._regions: list[Region] | None = None
        fields = {f.name: getattr(self.target, f.name) for f in dataclasses.fields(Target)}
        self.searched_target = _JointTarget(**fields, plain=self.target, weights=weights)
        self.searched_objectives = tuple(map(self._on_joints, self.objectives))
        self.searched_domain = Joint(Scope(still.searched_domain), weights)

    def joined(self, seeds: PyTree) -> Joint:
        return self.weights.joined(seeds)

    def example(self, searched: Joint) -> PyTree:
        return searched.x

    def arrays(self, arrays: list[Array], searched: Joint) -> list[Array]:
        if self._regions is None:  # One array at a time, as each takes many times its own size.
            large = self.weights.large
            self._regions = [compiling.jit(w.region)(arrays[w.number]) for w in large]
        moved = self._moved(arrays, searched.moves, self._regions)
        moving = {weight.number for weight in (*self.weights.small, *self.weights.large)}
        return [moved[n] if n in moving else a for n, a in enumerate(arrays)]

    def changes(self, arrays: list[Array], params: PyTree) -> tuple[str, ...]:
        from jfuzz._results.report import distances  # Not needed at `import jfuzz`.

        moved, weights = arrays_of(params), (*self.weights.small, *self.weights.large)
        return distances.in_words((w.name, w.given(arrays), moved[w.number]) for w in weights)

    def _on_joints(self, objective: Objective) -> Objective:
        def wrapped(method: Callable[..., PyTree]) -> Callable[..., PyTree]:
            def on_joint(_: Target, arrays: list[Array], joint: Joint, *y: PyTree) -> PyTree:
                return method(self.target, self.weights.moved(arrays, joint.moves), joint.x, *y)

            return on_joint

        return objective.replaced(
            judge=lambda trial: objective.judge(trial._replace(input=trial.input.x)),
            may_fail=lambda trial: objective.may_fail(trial._replace(input=trial.input.x)),
            observe=wrapped(objective.observe),
            observes=lambda _: objective.observes(self.target),
            sketch=wrapped(objective.sketch),
            must_be_finite=wrapped(objective.must_be_finite),
            locate=lambda case: None,  # A finding is located once its params are taken out of it.
            facts=lambda trial, case: {},
            screen=lambda: None,  # It is for params that all lanes share.
        )


@dataclasses.dataclass(eq=False, kw_only=True)
class _JointTarget(Target):
    plain: Target
    weights: Weights

    def __call__(self, arrays: list[Array], x: Joint) -> PyTree:
        return self.plain(self.weights.moved(arrays, x.moves), x.x)

    def output_shapes(self, arrays: list[Array], seeds: PyTree) -> PyTree:
        return jax.eval_shape(self, arrays, examples.one_example(seeds))

    def with_fn(self, fn: Callable[..., PyTree]) -> Target:
        return dataclasses.replace(self, fn=fn, plain=self.plain.with_fn(fn))
