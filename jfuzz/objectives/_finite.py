"""NaN and infinity in the outputs, and overflows that spoil them."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import Array, InputError, PyTree, Site, is_complex, is_inexact
from jfuzz._frontends.target import Target
from jfuzz._jaxpr.analyses.errors import has_overflow
from jfuzz._jaxpr.primitives.hazards import Hazard
from jfuzz._jaxpr.program import Program
from jfuzz._jaxpr.reading.tracing import trace
from jfuzz._jaxpr.running.copies import Copy
from jfuzz._locate.case import Case
from jfuzz._locate.non_finite import is_bad_anywhere, non_finite_site
from jfuzz._locate.widening import Widening
from jfuzz.objectives._base import (
    Objective,
    Options,
    Screen,
    Shown,
    Trial,
    Verdict,
    any_of,
    has_non_finite,
    inexact_leaves,
    output_lines,
    require_picker,
    widest_gap,
)
from jfuzz.objectives._differentiating import (
    WITH_GRADIENT,
    Wrt,
    differentiated,
    of_chosen,
    refusing_undifferentiable,
    require_wrt,
    wrt_names,
)

_RUINED = 0.1  # Of an output's size: the error that no rounding explains.
_NOTHING = 3e-10  # A result this small may well become 0, as may a subnormal one.
_HUGE = 1e12  # Its cube is near the end of float32.
_FINITENESS_TESTS = {"isfinite", "isinf", "isnan", "nan_to_num"}
_SHIFTING = re.compile("softmax|logsumexp|logadd")


def non_finite(*, state: bool = True) -> Objective:
    """Fails where any output is NaN or infinite.

    A value that reaches no output doesn't count, unless it overflows and so ruins a finite one.
    Such a finding is named `hidden_overflow`.

    Args:
        state: Whether the arrays that the function writes into NNX objects count as outputs.
    """
    return NonFinite(state=state)


class NonFinite(Objective):
    factory = "non_finite"
    weight = 0.2
    proved_in = "floats"
    seeks_non_finite = True
    test = """\
for leaf in numbers({fn}({args})):
    assert np.isfinite(leaf).all(), leaf
"""

    def __init__(self, state: bool = True) -> None:
        super().__init__(state=state)

    def observes(self, target: Target) -> bool:
        return self.options["state"] and target.may_write

    def observe(self, target: Target, arrays: list[Array], x: PyTree, y: PyTree) -> PyTree:
        return target.with_writes(arrays, x)[1] if self.observes(target) else None

    def is_settled_by(self, output: PyTree) -> bool:
        return is_bad_anywhere(output)

    def judge(self, trial: Trial) -> Verdict:
        floats = inexact_leaves((trial.output, trial.observed))
        if not floats:
            raise InputError(
                "The function has no float output, so non_finite() can never fail. Return the "
                "floats behind it, or use objectives.violates(prop)."
            )
        return Verdict(has_non_finite(floats), _headroom(floats))

    def must_be_finite(self, target: Target, arrays: list[Array], x: PyTree) -> PyTree:
        return target.with_writes(arrays, x) if self.observes(target) else target(arrays, x)

    def on_host(self) -> Objective:
        return NonFinite(state=False).replaced(name=self.name)

    def follow_ups(self) -> tuple[Objective, ...]:
        return (HiddenOverflow(),)

    def locate(self, case: Case) -> Site | None:
        if not self.observes(case.target) or is_bad_anywhere(case.output):
            return non_finite_site(case, None, case.output)
        return non_finite_site(case, case.target.with_writes, (case.output, case.observed))

    @classmethod
    def describe(cls, finding: Shown, options: Options) -> list[str]:
        lines = output_lines(finding.output)
        if lines and not is_bad_anywhere(finding.output):
            return ["finite, but the step writes the bad value into its params", *lines]
        return lines


def _headroom(output: PyTree) -> tuple[Array, ...]:
    """How far the output is from overflow, which guides where sums and products explode."""
    leaves = [a for a in inexact_leaves(output) if a.size]
    peaks = [jnp.log(jnp.abs(a).max().astype(jnp.float32) + 1e-30) for a in leaves]
    rooms = [math.log(float(jnp.finfo(a.dtype).max)) - peak for a, peak in zip(leaves, peaks)]
    return (jnp.stack(rooms),) if rooms else ()


class HiddenOverflow(Objective):
    """A value overflows, and a finite output is then far from what float64 gives."""

    factory = "hidden_overflow"
    reruns = True

    def leads_to(self, hazard: Hazard) -> bool:
        return hazard.event == "overflows"

    def concerns(self, program: Program, reach: float) -> bool:
        """No hazard watches products in float32, as only huge inputs make those overflow."""
        return reach > _HUGE

    def observe(self, target: Target, arrays: list[Array], x: PyTree, y: PyTree) -> PyTree:
        program, _ = trace(lambda *args: target.effects(*args), arrays, x, opens=True)
        # Loss scaling expects an overflow, and a kernel that stays closed has no float64.
        if _tests_finiteness(program) or program.uses("pallas_call"):
            return {"overflowed": np.False_, "exact": y, "states": ([], [])}
        wide = target.with_fn(Copy(target.fn, np.dtype(np.float64)))
        exact, state = wide.with_state(arrays, x) if target.may_write else (wide(arrays, x), [])
        return {
            "overflowed": has_overflow(program, jax.tree.leaves((arrays, x))),
            "exact": exact,
            "states": (target.with_state(arrays, x)[1] if state else [], state),
        }

    def judge(self, trial: Trial) -> Verdict:
        pairs = (trial.output, trial.observed["exact"]), trial.observed["states"]
        ruined = any_of(_is_ruined(*pair) for pair in pairs)
        return Verdict(trial.observed["overflowed"] & ruined & ~has_non_finite(pairs[0]))

    def locate(self, case: Case) -> Site | None:
        if _is_ruined(case.output, case.observed["exact"]):
            return Widening(case, case.program(opens=True)).overflow_site()
        written = case.with_writes.outputs[len(jax.tree.leaves(case.output)) :]
        return Widening(case, case.with_writes.keeping(written)).overflow_site()

    def facts(self, trial: Trial, case: Case) -> dict[str, PyTree]:
        is_written = _is_ruined(*trial.observed["states"])
        return (
            {"remarks": ("what the step writes into its params is ruined",)} if is_written else {}
        )

    def is_located_once(self, trial: Trial) -> bool:
        return True

    def expected(self, trial: Trial) -> PyTree:
        return trial.observed["exact"]

    @classmethod
    def describe(cls, finding: Shown, options: Options) -> list[str]:
        return widest_gap(finding, "function in float64")

    @classmethod
    def test_for(cls, finding: Shown, options: Options) -> tuple[str | None, dict[str, PyTree]]:
        return None, {}


def _is_ruined(got: PyTree, exact: PyTree) -> Array:
    def allowed(a: Array, truth: Array) -> Array:
        least = max(float(jnp.finfo(a.dtype).tiny), _NOTHING)
        return _RUINED * jnp.abs(truth).max(initial=0) + least

    pairs = zip(inexact_leaves(got), inexact_leaves(exact))
    return any_of(
        jnp.isfinite(a) & (jnp.abs(a.astype(b.dtype) - b) > allowed(a, b)) for a, b in pairs
    )


def _tests_finiteness(program: Program) -> bool:
    """JAX's own softmax and logsumexp do too, but only for their shift."""
    for node in program.walk():
        calls = node.origin.library_calls if node.name in ("is_finite", "eq", "ne") else ()
        is_test = node.name == "is_finite" or _FINITENESS_TESTS.intersection(calls)
        if is_test and not any(map(_SHIFTING.search, calls)):
            return True
    return False


def non_finite_grad(*, wrt: Wrt = None, of: Callable[[PyTree], Array] | None = None) -> Objective:
    """Fails where the gradient has a NaN or an infinity.

    Args:
        wrt: `"input"`, `"params"`, or the name of an argument or a list of them. By default, the
            params and the float leaves of the input that the domain moves.
        of: Picks the loss from the output. By default it is the sum of all float outputs,
            and of both parts of complex ones.
    """
    require_wrt(wrt)
    require_picker(of, "of")
    return NonFiniteGrad(wrt=wrt, of=of)


class NonFiniteGrad(Objective):
    factory = "non_finite_grad"
    proved_in = "floats"
    seeks_non_finite = True
    test = (
        WITH_GRADIENT
        + """\
for leaf in gradient:
    assert jnp.isfinite(leaf).all(), leaf
"""
    )

    def _loss(self, target: Target, arrays: list[Array], x: PyTree) -> Array:
        y, of = target(arrays, x), self.options["of"]
        totals = [jnp.sum(a) for a in inexact_leaves(of(y) if of else y)]
        terms = [total.real + total.imag if is_complex(total) else total for total in totals]
        if not terms:
            raise InputError("non_finite_grad() needs a float output. Pick the loss with of=.")
        return sum(terms[1:], terms[0])

    def _gradient(
        self, loss: Callable[..., Array], args: tuple[list[Array], PyTree], chosen: Sequence[bool]
    ) -> list[Array]:
        floats = list(itertools.compress(jax.tree.leaves(args), chosen))
        with refusing_undifferentiable("non_finite_grad()"):
            return jax.grad(of_chosen(loss, args, chosen))(floats) if floats else []

    def observe(self, target: Target, arrays: list[Array], x: PyTree, y: PyTree = None) -> PyTree:
        chosen = differentiated(self.factory, target, arrays, x, self.options["wrt"], is_inexact)
        return self._gradient(functools.partial(self._loss, target), (arrays, x), chosen)

    def must_be_finite(self, target: Target, arrays: list[Array], x: PyTree) -> PyTree:
        return self.observe(target, arrays, x)

    def screen(self) -> Screen | None:
        """Lanes take the input's gradient, and the params' is first taken for a whole batch."""

        def lean(target: Target, arrays: list[Array], x: PyTree) -> PyTree:
            chosen = differentiated(
                self.factory, target, arrays, x, self.options["wrt"], is_inexact
            )
            chosen[: len(arrays)] = [False] * len(arrays)
            return self._gradient(functools.partial(self._loss, target), (arrays, x), chosen)

        def may_fail(target: Target, arrays: list[Array], xs: PyTree) -> Array:
            def total(arrays: list[Array], xs: PyTree) -> Array:
                return jnp.sum(jax.vmap(lambda x: self._loss(target, arrays, x))(xs))

            chosen = [*map(is_inexact, arrays), *[False] * len(jax.tree.leaves(xs))]
            return has_non_finite(self._gradient(total, (arrays, xs), chosen))

        return (
            Screen(lean, may_fail)
            if "params" in wrt_names(self.options["wrt"] or "params")
            else None
        )

    def judge(self, trial: Trial) -> Verdict:
        return Verdict(has_non_finite(trial.observed))

    def locate(self, case: Case) -> Site | None:
        return non_finite_site(case, case.cached(self._observing), case.observed, is_gradient=True)

    def _observing(self, case: Case) -> Callable[..., PyTree]:
        return functools.partial(self.observe, case.target)
