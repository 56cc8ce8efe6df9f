"""The site of a NaN that decided something and vanished."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

from jfuzz._core import compiling
from jfuzz._core.clock import compiling_time
from jfuzz._core.types import Array, Operation, PyTree, Site
from jfuzz._findings.steps import site_of
from jfuzz._frontends.target import Target
from jfuzz._jaxpr import decisions
from jfuzz._jaxpr.nnx_scopes import module_scopes
from jfuzz._jaxpr.program import Node, Program, trace
from jfuzz.objectives._runtime import opened_program

_NOTICE = "Where it decides, test for NaN with jnp.isnan, and treat that as a failure."


class HiddenSites:
    def __init__(self, target: Target, arrays: list[Array], x: PyTree) -> None:
        with compiling_time(), module_scopes():
            self.program = opened_program(target, arrays, x)
        self.decisions = decisions.decisions_of(self.program)
        self._hidden = compiling.jit(
            lambda args, chosen: decisions.hidden(self.program, args, self.decisions, chosen),
            compiling.HASTY,
        )
        self._witnesses: dict[Node, Program] = {}

    def decision(self, arrays: list[Array], x: PyTree) -> Node | None:
        """The one that a hidden NaN decided, if any: the first that matters by itself."""
        args, numbers = jax.tree.leaves((arrays, x)), np.arange(len(self.decisions))
        happened, is_hidden = self._hidden(args, numbers >= 0) if len(numbers) else ([], False)
        if not is_hidden:
            return None
        met = np.flatnonzero(happened)
        alone = (n for n in met if self._hidden(args, numbers == n)[1])
        return self.decisions[next(alone, met[0])].node

    def site(
        self, arrays: list[Array], x: PyTree, blame: Callable[[Program], Site | None]
    ) -> Site | None:
        """Where that NaN began. `blame` finds that for the NaN that a program returns."""
        if (node := self.decision(arrays, x)) is None:
            return None
        if node not in self._witnesses:
            witness = functools.partial(decisions.witness, self.program, decision=node)
            with compiling_time():
                leaves = jax.tree.leaves((arrays, x))
                self._witnesses[node] = trace(lambda a: witness(a), leaves, merge=False)[0]
        cause = f"the NaN decides {self._in_words(node)}, and vanishes"
        if (source := blame(self._witnesses[node])) is None:
            return site_of(node, cause, _NOTICE)
        last = Operation(node.name, *node.origin.location, False, (), cause)
        remedy = f"{_NOTICE} {source.remedy}".strip()
        return dataclasses.replace(source, chain=(*source.chain, last), remedy=remedy)

    def _in_words(self, node: Node) -> str:
        tests = [loop.bodies[0] for loop in self.program.walk() if loop.name == "while"]
        if any(node in test.nodes for test in tests):
            return "whether the loop goes on"
        return node.name if node.name.startswith(("arg", "top")) else f"the comparison {node.name}"
