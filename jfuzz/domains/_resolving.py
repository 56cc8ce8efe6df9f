"""From what the user gives as a domain to one chart for each leaf."""

from __future__ import annotations

from jfuzz._core.types import InputError, PyTree
from jfuzz.domains._base import Chart, Domain, is_leaf, match
from jfuzz.domains._numpyro import constraint_charts, is_constraint


def is_domain(node: object) -> bool:
    """NumPyro's constraints count. They are pytree nodes, so this is the `is_leaf` of domains."""
    return isinstance(node, Domain) or is_constraint(node)


def charts_of(domain: PyTree, like: PyTree) -> list[Chart]:
    """The charts of a domain, or of a pytree of domains."""
    if isinstance(domain, tuple | list) and is_leaf(like):
        raise InputError(f"{domain!r} is not a domain. For bounds, use domains.box(low, high).")
    charts = []
    for part, sub_like in match("The domain", domain, like, is_domain):
        if isinstance(part, Domain):
            charts += part.charts(sub_like)
        elif is_constraint(part):
            charts += constraint_charts(part, sub_like)
        else:
            raise InputError(
                f"{part!r} is not a domain. Call a function of jfuzz.domains, such as "
                "box(low, high), or fixed() for a leaf that must not change."
            )
    return charts
