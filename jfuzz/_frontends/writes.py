"""The arrays that a function writes into NNX objects, which it needn't return."""

from __future__ import annotations

import dataclasses

import jax

from jfuzz._core.types import Array, PyTree
from jfuzz._frontends.target import Target, arrays_of


@dataclasses.dataclass(frozen=True)
class Writing(Target):
    """Returns the function's output, and each array that it replaced in its arguments."""

    _latest: list[PyTree] = dataclasses.field(default_factory=list, compare=False, repr=False)

    @classmethod
    def around(cls, target: Target) -> Writing:
        return cls(*(getattr(target, field.name) for field in dataclasses.fields(Target)))

    def params(self, arrays: list[Array]) -> PyTree:
        self._latest[:] = [super().params(arrays)]
        return self._latest[0]

    def __call__(self, arrays: list[Array], x: PyTree) -> tuple[PyTree, list[Array]]:
        x = jax.tree.map(lambda a: a, x)
        before = {id(a): a for a in (*arrays, *jax.tree.leaves(x))}
        y = super().__call__(arrays, x)
        after = *arrays_of(self._latest.pop() if self._latest else None), *jax.tree.leaves(x)
        return y, [a for a in after if id(a) not in before]
