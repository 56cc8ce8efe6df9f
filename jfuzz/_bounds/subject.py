"""Where every proof starts: a function on its seeds in a domain, and a property of it."""

from __future__ import annotations

import functools

import jax
import numpy as np

from jfuzz._bounds import clock
from jfuzz._bounds.grid import Grid
from jfuzz._bounds.reals import clauses
from jfuzz._bounds.reals.builder import Builder, Fixed, Operand
from jfuzz._bounds.reals.lowering import Lowering
from jfuzz._bounds.reals.problem import Problem
from jfuzz._core import compiling
from jfuzz._core.examples import count, one_example
from jfuzz._core.types import Array, PyTree, is_float, take
from jfuzz._findings.confirm import Confirmer
from jfuzz._frontends.target import _NEEDS_VALUES, Target, untraceable
from jfuzz._jaxpr.program import Program
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxpr.running.raising import catching, caught
from jfuzz.domains._space import Space
from jfuzz.objectives._base import Objective, Trial, any_of


class Subject:
    """A function on seeds of one shape, in a domain. Raises `InputError` if they don't fit.

    Attributes:
        outputs: The shapes and dtypes of one output.
    """

    def __init__(self, target: Target, arrays: list[Array], seeds: PyTree, domain: PyTree) -> None:
        self.target, self.arrays, self.seeds, self.domain = target, arrays, seeds, domain
        self.count, self.example = count(seeds), one_example(seeds)
        target.learn(self.example)
        self.space = Space(domain, self.example)
        self.space.check(seeds)
        self.outputs = target.output_shapes(arrays, seeds)

    @functools.cached_property
    def grid(self) -> Grid:
        """Raises `Unsupported` unless the domain is made of boxes."""
        return Grid(self.space, self.seeds)

    def seed(self, number: int) -> PyTree:
        return take(self.seeds, number)

    def operands(self) -> tuple[Builder, list[Operand]]:
        """An empty graph, and the leaves of the params and of the input in it."""
        builder = Builder(len(self.grid.whole))
        return builder, [*map(Fixed, self.arrays), *self.grid.operands(builder)]

    def attack_dtype(self, program: Program) -> type[np.floating]:
        """One that tells the inputs apart, and the values of `program`."""
        sizes = np.maximum(-self.grid.low, self.grid.high)[:, self.grid.whole]
        is_wide = "float64" in float_names(program) or (sizes > 2**24).any()
        return np.float64 if is_wide else np.float32


class Property:
    """That no input of a subject fails an objective. Unless it `is_provable`, it only runs trials.

    `baselines` are those of the objective for all seeds, if they are at hand.

    Attributes:
        program: From the params, the input and the baseline to whether the input may fail, and
            then to the values that the objective reads.
    """

    def __init__(self, subject: Subject, objective: Objective, baselines: PyTree = None) -> None:
        self.subject, self.objective, target = subject, objective, subject.target
        self.confirmer = Confirmer(target, [objective])
        self._baselines = baselines
        self.in_floats = objective.proved_in == "floats"
        self.is_provable = objective.proved_in is not None
        if not self.is_provable:
            return
        baseline = functools.partial(objective.baseline, target)
        like = jax.eval_shape(baseline, subject.arrays, subject.example)
        try:
            operands = subject.arrays, subject.example, like
            self.program, _ = trace(self._judged, *operands, raises=True)
        except _NEEDS_VALUES as error:
            raise untraceable(f"The objective {objective.name}", error) from error
        self._may_raise = self.program.may_raise
        if self._may_raise:
            self.program, _ = trace(self._or_raises, *operands)
        self._has_baseline = bool(jax.tree.leaves(like))

    def _judged(self, arrays: list[Array], x: PyTree, baseline: PyTree) -> tuple[Array, PyTree]:
        """Whether `x` may fail, and the values that the objective reads."""
        y = self.subject.target(arrays, x)
        observed = self.objective.observe(self.subject.target, arrays, x, y)
        return self.objective.may_fail(Trial(x, y, observed, baseline)), (y, observed)

    def _or_raises(self, *operands: PyTree) -> list[Array]:
        """The outputs of `program`, where an error in a callback is a failure too."""
        (failed, *values), _, raisers = catching(self.program, jax.tree.leaves(operands))
        return [any_of([failed, *(~silence.kept for silence in raisers.values())]), *values]

    @property
    def baselines(self) -> PyTree:
        """One seed at a time, as a confirmation computes them, so that ties fall the same way."""
        if self._baselines is None and self._has_baseline:
            baseline = functools.partial(self.objective.baseline, self.subject.target)
            # A seed that raises is refuted as it is, whatever its baseline.
            one = compiling.jit(
                functools.partial(caught, baseline) if self._may_raise else baseline
            )
            arrays, rows = jax.device_put(self.subject.arrays), []
            for n in range(self.subject.count):
                rows.append(jax.device_get(one(arrays, self.subject.seed(n))))
                clock.check_time()
            self._baselines = jax.tree.map(lambda *parts: np.stack(parts), *rows)
        return self._baselines

    @property
    def is_empty(self) -> bool:
        """Whether the verdict reads the input only through arrays without elements."""
        needed, meets_empty = {self.program.outputs[0]}, False
        for node in reversed(self.program.nodes):
            if not needed.isdisjoint(node.outputs):
                filled = [value for value in node.inputs if getattr(value.aval, "size", 1)]
                meets_empty |= len(filled) < len(node.inputs)
                needed.update(filled)
        return meets_empty and needed.isdisjoint(self.program.inputs)

    def trial(self, seed: int, x: PyTree) -> Trial | None:
        """The trial if `x` fails on the user's own function."""
        return self.confirmer.trial(0, self.subject.arrays, x, self.subject.seed(seed))

    def problem(self) -> Problem:
        """Raises `Unsupported` for what has no bound rule."""
        subject, grid, program = self.subject, self.subject.grid, self.program
        builder, operands = subject.operands()
        baselines = [Fixed(leaf, True) for leaf in jax.tree.leaves(self.baselines)]
        lowering = Lowering(builder)
        lowering.run(program.keeping(program.outputs[:1]), [*operands, *baselines])
        network = set(program.keeping(program.outputs[1:]).nodes)
        atoms, claim = clauses.state(lowering, program, network)
        dtype = subject.attack_dtype(program)
        return Problem(*builder.finish(atoms), claim, grid.whole, dtype, grid.balls)


def float_names(*programs: Program) -> list[str]:
    """Of the floating-point dtypes that the programs compute in."""
    values = [value for program in programs for value in program.inputs]
    values += [v for program in programs for node in program.walk() for v in node.outputs]
    return sorted({value.aval.dtype.name for value in values if is_float(value.aval)})
