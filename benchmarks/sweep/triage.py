"""Judges what jfuzz found by mpmath's exact values."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from benchmarks.sweep import exact
from benchmarks.sweep.entries import ATOL

FAULT = "fault"
SINGULAR = "singularity"  # The exact answer doesn't exist, or the dtype can't hold it.
ILL_CONDITIONED = "ill-conditioned"  # The input's last bits move the exact answer as much.
SUBNORMAL = "subnormal"  # JAX documents that it flushes such inputs to zero.
FALSE_ALARM = "false alarm"  # JAX's answer is right.
DOCUMENTED = "documented"

# Symptoms that a function's own docstring warns of. Model-labelled.
_FAST_VARIANCE = ("jax.nn.standardize", "nn.LayerNorm", "nn.GroupNorm", "nn.BatchNorm")
_WARNED_OF = {
    ("linalg.expm", "non-finite value"),  # `max_squarings`
    ("nn.GroupNorm.masked", "wrong value"),  # `use_fast_variance`
    ("nn.dot_product_attention_weights.float16", "non-finite value"),  # `dtype`
    ("distrax.Gumbel.log_survival_function", "wrong value"),
    ("distrax.Gumbel.log_survival_function", "non-finite value"),
    ("numpyro.Categorical.entropy", "non-finite value"),  # `arg_constraints`
    ("optimistix.Dogleg", "wrong value"),  # `atol`
    *((name, symptom) for name in _FAST_VARIANCE for symptom in ("wrong value", "wrong gradient")),
}

_GROSS = 0.5  # Of the search's tolerance, because shrinking ends at that tolerance.


@dataclasses.dataclass(frozen=True)
class Verdict:
    label: str
    what: str  # "value" or "gradient"
    input: dict
    got: float = np.nan
    want: float = np.nan
    place: str = ""  # Of a gradient: with respect to what.

    @property
    def symptom(self):
        return f"{'wrong' if np.isfinite(self.got) else 'non-finite'} {self.what}"


def judge(entry, observed):
    """A failure has no objective, and is judged by its value and then by its gradient."""
    objective = observed["objective"]
    if objective in (None, "non_finite", "differs_from"):
        verdict = _compare(entry, observed, "value")
        if objective or verdict.label != FALSE_ALARM or observed["jacobian"] is None:
            return verdict
    return _compare(entry, observed, "gradient")


def _compare(entry, observed, what):
    given = observed["input"]
    at, limits = exact.point(entry, given), jnp.finfo(entry.dtype)
    places, greatest = exact.places(entry, at), float(limits.max)
    compute = exact.value if what == "value" else exact.jacobian

    def truth(point):
        return compute(entry, point).astype(float)

    got, want = np.array(observed["value" if what == "value" else "jacobian"]), truth(at)
    held = np.abs(want) <= greatest
    if not held.all() or not np.abs(exact.value(entry, at).astype(float)).max() <= greatest:
        return Verdict(SINGULAR, what, given)
    got = np.broadcast_to(got, want.shape)  # A call that raised has one NaN.
    # As in `wrong_gradient`, a slope is measured against the whole gradient of its output.
    size = np.abs(want) if what == "value" else np.linalg.norm(want, axis=1, keepdims=True)
    error = np.nan_to_num(np.abs(got - want), nan=np.inf, posinf=np.inf)
    allowed = _GROSS * (ATOL + entry.rtol * size) / (1 if what == "value" else len(places) ** 0.5)
    if (error <= allowed).all():
        return Verdict(FALSE_ALARM, what, given)

    sway = np.zeros(want.shape)
    for name, index in places:
        for sign in (-1, 1):
            step = sign * 4 * float(limits.eps) * at[name][index]
            if step and (near := exact.moved(entry, at, (name, index), step)):
                sway += np.nan_to_num(np.abs(truth(near) - want), nan=0, posinf=1e300)
    excess = error / (allowed + sway)
    worst = np.unravel_index(np.argmax(excess), excess.shape)
    numbers = np.abs([float(at[name][index]) for name, index in places])
    if ((0 < numbers) & (numbers < float(limits.tiny))).any():
        label = SUBNORMAL
    else:
        label = FAULT if excess[worst] > 1 else ILL_CONDITIONED
    name, index = places[worst[1]] if what == "gradient" else ("", ())
    verdict = Verdict(label, what, given, got[worst], want[worst], f"{name}{[*index] or ''}")
    if label == FAULT and (entry.name, verdict.symptom) in _WARNED_OF:
        return dataclasses.replace(verdict, label=DOCUMENTED)
    return verdict
