"""Gradients that are finite, but wrong or useless."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np

from jfuzz._core.types import Array, InputError, PyTree, Site, is_float
from jfuzz._frontends.target import Target
from jfuzz._jaxpr.analyses.slopes import SlopeCheck
from jfuzz._locate.case import Case
from jfuzz._locate.gradients import Flat, RuleSites, StallSites, norm_of
from jfuzz.objectives._base import (
    Objective,
    Options,
    Shown,
    Trial,
    Verdict,
    output_lines,
    require_number,
    require_picker,
)
from jfuzz.objectives._differentiating import (
    WITH_GRADIENT,
    Picker,
    Wrt,
    differentiated,
    refusing_undifferentiable,
    require_wrt,
)


def wrong_gradient(
    *, wrt: Wrt = None, of: Picker = None, atol: float = 1e-3, rtol: float = 1e-2
) -> Objective:
    """Fails where the function is smooth, and `jax.grad` is not its slope.

    That finds a wrong `custom_vjp` or `custom_jvp` rule, and a `where` that hides a slope. The
    judge is finite differences in float64, so kinks and rounding raise no alarm. A deliberate
    `stop_gradient` does. NaN gradients are left to `non_finite_grad`.

    Args:
        wrt: As for `non_finite_grad`.
        of: Picks what to differentiate from the output. By default, every float output.
        atol, rtol: The slopes may be `atol + rtol * norm(gradient)` apart.
    """
    require_wrt(wrt)
    require_picker(of, "of")
    return WrongGradient(
        wrt=wrt, of=of, atol=require_number("atol", atol), rtol=require_number("rtol", rtol)
    )


class WrongGradient(Objective):
    factory = "wrong_gradient"
    weight = 1.0
    is_sketched = True
    test = None

    def _flattened(self, target: Target, arrays: list[Array], x: PyTree) -> Flat:
        return _flattened(self.factory, target, arrays, x, self.options["wrt"], self.options["of"])

    def _check(self, target: Target, arrays: list[Array], x: PyTree) -> SlopeCheck:
        fn, args, moving = self._flattened(target, arrays, x)
        # Each array of weights counts as one element, or they would drown out the input.
        shares = {n: args[n].size ** -0.5 if n < len(arrays) else 1.0 for n in moving}
        with refusing_undifferentiable("wrong_gradient()"):
            return SlopeCheck(fn, args, shares)

    def observe(self, target: Target, arrays: list[Array], x: PyTree, y: PyTree) -> PyTree:
        return self._check(target, arrays, x).compare(
            self.options["atol"], self.options["rtol"], True
        )

    def sketch(self, target: Target, arrays: list[Array], x: PyTree, y: PyTree) -> PyTree:
        check = self._check(target, arrays, x)
        return check.compare(self.options["atol"], self.options["rtol"], False) | {
            "drift": check.drift()
        }

    def judge(self, trial: Trial) -> Verdict:
        excess, drift = trial.observed["excess"], trial.observed.get("drift")
        margins = [-jnp.log(excess + 1e-12)]
        if drift is not None:
            margins.append(jnp.log1p(1 / (drift + 1e-12)))
        return Verdict(excess > 1, tuple(margins), trial.observed["tested"])

    def locate(self, case: Case) -> Site | None:
        return case.cached(RuleSites, self._flattened, self.options["rtol"]).site(case.args)

    def expected(self, trial: Trial) -> PyTree:
        return trial.observed

    @classmethod
    def describe(cls, finding: Shown, options: Options) -> list[str]:
        claimed, measured = (float(finding.expected[name]) for name in ("gradient", "differences"))
        slopes = f"jax.grad gives {claimed:.4g}, finite differences {measured:.4g}"
        return [f"along one direction, {slopes}", *output_lines(finding.output)]


def vanishing_gradient(
    *, min_loss: float = 1.0, max_norm: float = 1e-6, wrt: Wrt = None, of: Picker = None
) -> Objective:
    """Fails where the loss is high and finite, but its gradient is gone, so training is stuck.

    Args:
        min_loss: A loss of at least this is high. Choose one that training should get far below.
        max_norm: A gradient whose L2 norm is at most this is gone.
        wrt: As for `non_finite_grad`. By default the parameters, if there are any.
        of: Picks the loss from the output. By default it is the sum of all float outputs.
    """
    require_wrt(wrt)
    require_picker(of, "of")
    min_loss = require_number("min_loss", min_loss, -math.inf)
    return VanishingGradient(
        min_loss=min_loss, max_norm=require_number("max_norm", max_norm), wrt=wrt, of=of
    )


class VanishingGradient(Objective):
    factory = "vanishing_gradient"
    weight = 3.0
    test = (
        WITH_GRADIENT
        + """\
norm = np.sqrt(sum(np.sum(np.asarray(a, np.float64) ** 2) for a in gradient))
assert not ({min_loss} <= loss < np.inf and norm <= {max_norm}), (loss, norm)
"""
    )

    def _loss(self, target: Target, arrays: list[Array], x: PyTree) -> Flat:
        wrt = self.options["wrt"] or ("params" if any(map(is_float, arrays)) else None)
        fn, args, moving = _flattened(self.factory, target, arrays, x, wrt, self.options["of"])

        def loss(*args: Array) -> Array:
            terms = [jnp.sum(a) for a in jax.tree.leaves(fn(*args)) if is_float(a)]
            if not terms:
                raise InputError(
                    "vanishing_gradient() needs a float output. Pick the loss with of=."
                )
            return sum(terms[1:], terms[0])

        return loss, args, moving

    def observe(self, target: Target, arrays: list[Array], x: PyTree, y: PyTree) -> PyTree:
        loss, args, moving = self._loss(target, arrays, x)
        with refusing_undifferentiable("vanishing_gradient()"):
            value, gradient = jax.value_and_grad(loss, moving)(*args)
        return {"loss": value.astype(jnp.float32), "norm": norm_of(gradient)}

    def judge(self, trial: Trial) -> Verdict:
        min_loss, max_norm = self.options["min_loss"], self.options["max_norm"]
        loss, norm = trial.observed["loss"], trial.observed["norm"]
        rise = (loss - min_loss) / (abs(min_loss) or 1.0)
        too_steep = jnp.log(norm + 1e-37) - math.log(max_norm + 1e-37)
        too_steep = jnp.where(too_steep > 0, too_steep, 0)
        # The gradient also vanishes at a minimum, so the loss comes first.
        both = jnp.where(rise < 0, 100 * (1 - rise), too_steep)
        # A clip cuts the gradient with no warning, but at a still higher loss.
        climb = jnp.where(rise < 0, 1 - rise, 1 / (1 + jnp.abs(rise)))
        return Verdict((loss >= min_loss) & (loss < jnp.inf) & (norm <= max_norm), (both, climb))

    def locate(self, case: Case) -> Site | None:
        return case.cached(StallSites, self._loss, self.options["max_norm"]).site(case.args)

    def expected(self, trial: Trial) -> PyTree:
        return trial.observed

    @classmethod
    def describe(cls, finding: Shown, options: Options) -> list[str]:
        loss, norm = (float(finding.expected[name]) for name in ("loss", "norm"))
        stall = f"the loss is {loss:.4g}, but the norm of its gradient is {norm:.3g}"
        return [stall, *output_lines(finding.output)]


def _flattened(
    name: str, target: Target, arrays: list[Array], x: PyTree, wrt: Wrt, of: Picker
) -> Flat:
    args, structure = jax.tree.flatten((arrays, x))

    def fn(*args: Array) -> PyTree:
        y = target(*jax.tree.unflatten(structure, args))
        return of(y) if of else y

    return fn, args, tuple(np.flatnonzero(differentiated(name, target, arrays, x, wrt)).tolist())
