"""Gradients that are finite, but wrong or useless."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jfuzz._core.types import Array, InputError, PyTree, is_float
from jfuzz._frontends.target import Target
from jfuzz._jaxpr.slopes import SlopeCheck
from jfuzz.objectives._base import Objective, Trial, Verdict, require_number
from jfuzz.objectives._changes import require_picker

Picker = Callable[[PyTree], PyTree] | None


def wrong_gradient(
    *, wrt: str | None = None, of: Picker = None, atol: float = 1e-3, rtol: float = 1e-2
) -> Objective:
    """Fails where the function is smooth, and `jax.grad` is not its slope.

    That finds a wrong `custom_vjp` or `custom_jvp` rule, and a `where` that hides a slope. The
    judge is finite differences in float64, so kinks and rounding raise no alarm. A deliberate
    `stop_gradient` does. NaN gradients are left to `non_finite_grad`.

    Args:
        wrt: `"input"`, `"params"`, or by default the float leaves of both.
        of: Picks what to differentiate from the output. By default, every float output.
        atol, rtol: The slopes may be `atol + rtol * norm(gradient)` apart.
    """
    _require_wrt(wrt)
    require_picker(of, "of")
    atol, rtol = require_number("atol", atol), require_number("rtol", rtol)

    def observe(target: Target, arrays: list[Any], x: PyTree, thorough: bool = True) -> PyTree:
        fn, args, moving = flattened("wrong_gradient", target, arrays, x, wrt, of)
        # Each array of weights counts as one element, or they would drown out the input.
        shares = {n: args[n].size ** (-0.5 * (n < len(arrays))) for n in moving}
        check = _differentiated("wrong_gradient", lambda: SlopeCheck(fn, args, shares))
        found: dict[str, Any] = check.compare(atol, rtol, thorough)
        return found if thorough else found | {"drift": check.drift()}

    def judge(trial: Trial) -> Verdict:
        excess, drift = trial.observed["excess"], trial.observed.get("drift")
        margins = [-jnp.log(excess + 1e-12)]
        if drift is not None:
            margins.append(jnp.log1p(1 / (drift + 1e-12)))
        return Verdict(excess > 1, tuple(margins))

    sketch = functools.partial(observe, thorough=False)
    options: Any = {"sketch": sketch, "blame": "rule", "shows_observed": True, "weight": 1.0}
    objective = Objective("wrong_gradient", judge, observe, tolerance=(atol, rtol), **options)
    return objective.made_by("wrong_gradient", wrt=wrt, of=of, atol=atol, rtol=rtol)


def vanishing_gradient(
    *, min_loss: float = 1.0, max_norm: float = 1e-6, wrt: str | None = None, of: Picker = None
) -> Objective:
    """Fails where the loss is high and finite, but its gradient is gone, so training is stuck.

    Args:
        min_loss: A loss of at least this is high. Choose one that training should get far below.
        max_norm: A gradient whose L2 norm is at most this is gone.
        wrt: `"input"` or `"params"`. By default the parameters, if there are any.
        of: Picks the loss from the output. By default it is the sum of all float outputs.
    """
    _require_wrt(wrt)
    require_picker(of, "of")
    min_loss = require_number("min_loss", min_loss, -math.inf)
    max_norm = require_number("max_norm", max_norm)

    def observe(target: Target, arrays: list[Any], x: PyTree) -> PyTree:
        loss, args, moving = stalling_loss(target, arrays, x, wrt, of)
        value, gradient = _differentiated(
            "vanishing_gradient", lambda: jax.value_and_grad(loss, moving)(*args)
        )
        return {"loss": value.astype(jnp.float32), "norm": norm_of(gradient)}

    def judge(trial: Trial) -> Verdict:
        loss, norm = trial.observed["loss"], trial.observed["norm"]
        rise = (loss - min_loss) / (abs(min_loss) or 1.0)
        too_steep = jnp.log(norm + 1e-37) - math.log(max_norm + 1e-37)
        too_steep = jnp.where(too_steep > 0, too_steep, 0)
        # The gradient also vanishes at a minimum, so the loss comes first.
        both = jnp.where(rise < 0, 100 * (1 - rise), too_steep)
        # A clip cuts the gradient with no warning, but at a still higher loss.
        climb = jnp.where(rise < 0, 1 - rise, 1 / (1 + jnp.abs(rise)))
        return Verdict((loss >= min_loss) & (loss < jnp.inf) & (norm <= max_norm), (both, climb))

    objective = Objective(
        "vanishing_gradient", judge, observe, blame="stall", shows_observed=True, weight=3.0
    )
    options = {"min_loss": min_loss, "max_norm": max_norm, "wrt": wrt, "of": of}
    return objective.made_by("vanishing_gradient", **options)


def stalling_loss(
    target: Target, arrays: list[Any], x: PyTree, wrt: str | None, of: Picker
) -> tuple[Callable[..., Array], list[Any], tuple[int, ...]]:
    """As `flattened`, for the loss of `vanishing_gradient`."""
    wrt = wrt or ("params" if any(map(is_float, arrays)) else "input")
    fn, args, moving = flattened("vanishing_gradient", target, arrays, x, wrt, of)

    def loss(*args: Any) -> Array:
        terms = [jnp.sum(a) for a in jax.tree.leaves(fn(*args)) if is_float(a)]
        if not terms:
            raise InputError("vanishing_gradient() needs a float output. Pick the loss with of=.")
        return sum(terms[1:], terms[0])

    return loss, args, moving


def flattened(
    name: str, target: Target, arrays: list[Any], x: PyTree, wrt: str | None, of: Picker
) -> tuple[Callable[..., PyTree], list[Any], tuple[int, ...]]:
    """The function over flat arguments, those, and the numbers of the ones to differentiate."""
    args, structure = jax.tree.flatten((arrays, x))
    skipped = ["input" if n < len(arrays) else "params" for n in range(len(args))]
    moving = [n for n, a in enumerate(args) if is_float(a) and a.size and wrt != skipped[n]]
    if not moving:
        raise InputError(
            f"{name}(wrt={wrt!r}) has no float leaf to differentiate. "
            "Pass the model's weights as params=, or use float seeds."
        )

    def fn(*args: Any) -> PyTree:
        y = target(*jax.tree.unflatten(structure, args))
        return of(y) if of else y

    return fn, args, tuple(moving)


def norm_of(gradient: PyTree) -> Array:
    """Scaled first: the square of 1e-20 is 0 in float32."""
    leaves = [a.astype(jnp.float32) for a in jax.tree.leaves(gradient)]
    scale = jnp.stack([jnp.abs(a).max(initial=0) for a in leaves]).max() + 1e-30
    return scale * jnp.sqrt(sum(jnp.sum((a / scale) ** 2) for a in leaves))


def _differentiated(name: str, differentiate: Callable[[], Any]) -> Any:
    try:
        return differentiate()
    except InputError:
        raise
    except (ValueError, NotImplementedError) as error:
        raise InputError(
            f"{name}() needs a function that jax.grad accepts, but: {error}"
        ) from error


def _require_wrt(wrt: Any) -> None:
    if wrt not in (None, "input", "params"):
        raise InputError(f'wrt must be "input", "params" or None, not {wrt!r}.')
