"""Runs a jaxpr again under a new trace, with each operation at its own line."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jfuzz._core.types import Array, PyTree
from jfuzz._jaxpr.internals import CALLS, opened
from jfuzz._jaxpr.origins import borrowing

Apply = Callable[[Any, list[Any]], Sequence[Any]]
# The outputs of a body and the state after it, from its arguments and the state before.
Enter = Callable[[Any, list[Any], PyTree], tuple[list[Any], PyTree]]


class Stays(Exception):
    """There is no rewrite for some operation, so the jaxpr is left as it is."""


def equations(closed: Any) -> Iterator[Any]:
    """Those of inner jaxprs too. One that is called twice counts once."""
    stack, seen = [opened(closed)], set[int]()
    while stack:
        for eqn in stack.pop().eqns:
            yield eqn
            inner = [j for j in jaxprs_in_params(eqn.params) if id(j) not in seen]
            seen.update(map(id, inner))
            stack += inner


def run(closed: Any, args: Sequence[Array], apply: Apply, consts: Any = None) -> list[Array]:
    jaxpr, consts = opened(closed), consts or getattr(closed, "consts", ())
    values = dict(zip(jaxpr.invars, args, strict=True)) | dict(zip(jaxpr.constvars, consts))

    def read(var: Any) -> Any:
        return var.val if isinstance(var, Literal) else values[var]

    for eqn in jaxpr.eqns:
        stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
        with borrowing(eqn.source_info.traceback, stack):
            values.update(zip(eqn.outvars, apply(eqn, [*map(read, eqn.invars)])))
    return [*map(read, jaxpr.outvars)]


def bind(eqn: JaxprEqn, args: Sequence[Array], **changed: Any) -> list[Array]:
    out = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params | changed))
    return list(out) if eqn.primitive.multiple_results else [out]


def has_body(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    return name in ("scan", "while", "cond") or CALLS.get(name) in eqn.params


def through(
    eqn: JaxprEqn, args: list[Array], enter: Enter, state: PyTree
) -> tuple[list[Array], PyTree]:
    """An equation that `has_body`, with `state` carried along."""
    name, params = eqn.primitive.name, eqn.params
    if name == "scan":
        return _scan(eqn, args, enter, state)
    if name == "while":
        first, second = params["cond_nconsts"], params["body_nconsts"]
        return lax.while_loop(
            lambda now: enter(params["cond_jaxpr"], [*args[:first], *now[0]], now[1])[0][0],
            lambda now: enter(params["body_jaxpr"], [*args[first:][:second], *now[0]], now[1]),
            (args[first + second :], state),
        )
    if name != "cond":
        return enter(params[CALLS[name]], args, state)
    if params.get("branches_platforms"):
        raise Stays
    branches = [lambda body=body: enter(body, args[1:], state) for body in params["branches"]]
    return lax.switch(args[0], branches)


def _scan(eqn: Any, args: list[Array], enter: Enter, state: PyTree) -> tuple[list[Array], PyTree]:
    body = opened(eqn.params["jaxpr"])
    whole = sum(a.aval.ndim == b.aval.ndim for a, b in zip(eqn.invars, body.invars))
    carried = sum(a.aval.ndim == b.aval.ndim for a, b in zip(eqn.outvars, body.outvars))
    constants, carry, scanned = args[: whole - carried], args[whole - carried : whole], args[whole:]
    if not all(hasattr(a, "shape") for a in scanned):
        raise Stays

    def step(now: PyTree, row: list[Array]) -> PyTree:
        out, after = enter(eqn.params["jaxpr"], [*constants, *now[0], *row], now[1])
        return (out[:carried], after), out[carried:]

    length, reverse = eqn.params["length"], eqn.params["reverse"]
    (last, state), rows = lax.scan(step, (carry, state), scanned, length, reverse)
    return [*last, *rows], state
