"""Calls host functions on examples, and remembers their answers, since calls are dear."""

from __future__ import annotations

import contextlib
import contextvars
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import cachetools
import jax
import numpy as np

from jfuzz._core.examples import is_array_like
from jfuzz._core.types import Array, InputError, PyTree, is_bool, is_inexact, is_integer, is_key
from jfuzz._frontends import arguments
from jfuzz._frontends.host import callee, faults
from jfuzz._frontends.host.function import Function, HostFunction, without_jax
from jfuzz._frontends.target import CALLING_ADVICE, Target

if TYPE_CHECKING:
    from jfuzz._frontends.host.workers import Workers

Stops = Callable[[], bool]
_MEMORY_BYTES, _ENTRY_BYTES = 64 << 20, 1 << 10


class Answer(NamedTuple):
    """Numbers in the output are NumPy arrays. Its other leaves, such as text, are as they came."""

    output: PyTree
    fault: faults.Fault | None = None


class Caller:
    """For one function, and the params of one search."""

    def __init__(self, function: HostFunction, params: PyTree, batched: bool) -> None:
        self.function, self.batched = function, batched
        self.first = () if params is None else (without_jax(params),)
        self.unpacking: arguments.Unpacking | None = None
        self._memory = cachetools.LRUCache[bytes, Answer](_MEMORY_BYTES, _size)
        self._workers: Workers | None = None

    def answers(
        self, examples: Sequence[PyTree], stops: Stops, afresh: bool = False
    ) -> list[Answer | None]:
        """None for those that it didn't get to before `stops()`."""
        keys = [*map(_key, examples)]
        known = {key: None if afresh else self._memory.get(key) for key in keys}
        new = {key: x for key, x in zip(keys, examples) if known[key] is None}
        if new and not self.unpacking:
            key = next(iter(new))
            self.unpacking, known[key] = self._first_call(new.pop(key))
        if new and self.unpacking:
            known |= zip(new, self._call(self.unpacking, [*new.values()], stops))
        for key, answer in known.items():
            if answer and _size(answer) <= _MEMORY_BYTES:
                self._memory[key] = answer
        return [known[key] for key in keys]

    def _first_call(self, x: PyTree) -> tuple[arguments.Unpacking, Answer | None]:
        """Where the signature allows several ways to call, the first that returns is taken."""
        if not (ways := arguments.ways_to_call(self.function.__wrapped__, self.first, x)):
            raise InputError(f"{self.function.__name__} can't take an example. {CALLING_ADVICE}")
        failed = []
        for way in ways:
            (answer,) = self._call(way, [x], lambda: False)
            if not (answer and answer.fault):
                return way, answer
            is_refused = answer.fault.kind == "TypeError" and "argument" in answer.fault.cause
            failed.append((is_refused, way, answer))
        return min(failed, key=lambda tried: tried[0])[1:]

    def _call(
        self, way: arguments.Unpacking, examples: list[PyTree], stops: Stops
    ) -> list[Answer | None]:
        if not self.batched:
            return self._send(way, [jax.tree.map(_copy, x) for x in examples], stops)
        size = -(-len(examples) // max(self.function.workers, 1))
        groups = [examples[n : n + size] for n in range(0, len(examples), size)]
        batches = [jax.tree.map(_stack, *group) for group in groups]
        answers: list[Answer | None] = []
        for group, answer in zip(groups, self._send(way, batches, stops)):
            if answer and not answer.fault:
                answers += self._rows(answer.output, len(group))
            elif answer and len(group) > 1:  # Only the rows that fail alone are to blame.
                answers += [self._call(way, [x], stops)[0] for x in group]
            else:
                answers += [answer] * len(group)
        return answers

    def _rows(self, output: PyTree, count: int) -> list[Answer]:
        def is_texts(node: object) -> bool:
            return isinstance(node, list) and any(isinstance(item, str) for item in node)

        leaves, structure = jax.tree.flatten(output, is_texts)
        for leaf in leaves:
            if (shape := np.shape(leaf))[:1] != (count,):
                raise InputError(
                    f"With batched=True, {self.function.__name__} must return one row per input "
                    f"row, but for {count} it gave an output of shape {shape}. Return each row's "
                    "own, or drop batched=True."
                )
        rows = ([_copy(leaf[n]) for leaf in leaves] for n in range(count))
        return [Answer(jax.tree.unflatten(structure, row)) for row in rows]

    def _send(
        self, way: arguments.Unpacking, inputs: list[PyTree], stops: Stops
    ) -> list[Answer | None]:
        spell = way._replace(params=False).call
        requests = [spell((), x, lambda *args, **named: (way.params, args, named)) for x in inputs]
        if not self.function.workers:
            return [None if stops() else self._here(request) for request in requests]
        from jfuzz._frontends.host.workers import Workers  # Not needed at `import jfuzz`.

        self._workers = self._workers or Workers(self.function, self.first)
        endings = self._workers.endings(requests, stops)
        return [ending and Answer(_as_arrays(ending[0]), ending[1]) for ending in endings]

    def _here(self, request: callee.Request) -> Answer:
        output, raised = callee.attempt(self.function.__wrapped__, self.first, request)
        return Answer(_as_arrays(output), raised and faults.of_exception(raised))

    def close(self) -> None:
        if self._workers:
            self._workers.close()


class _Session(NamedTuple):
    params: PyTree
    callers: dict[int, Caller]  # By the id of the function, which each keeps alive.
    closing: contextlib.ExitStack


_session: contextvars.ContextVar[_Session] = contextvars.ContextVar("host functions")


@contextlib.contextmanager
def hosting(params: PyTree) -> Iterator[None]:
    """Host functions can be called in this block, and their workers end with it."""
    with contextlib.ExitStack() as closing:
        closing.callback(_session.reset, _session.set(_Session(params, {}, closing)))
        yield


def caller_of(target: Target) -> Caller:
    """A function that `on_host` has not marked is called in this process."""
    params, callers, closing = _session.get()
    if id(fn := target.fn) not in callers:
        function = fn if isinstance(fn, HostFunction) else HostFunction(fn)
        callers[id(fn)] = Caller(function, params, target.batched)
        closing.callback(callers[id(fn)].close)
    return callers[id(fn)]


def known_caller(fn: Function) -> Caller | None:
    """If `fn` has been called on the host in this block."""
    session = _session.get(None)
    return session.callers.get(id(fn)) if session else None


def is_numeric(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray) and (is_inexact(leaf) or is_integer(leaf) or is_bool(leaf))


def numbers_of(output: PyTree) -> PyTree:
    """With None for its other leaves."""
    return jax.tree.map(lambda leaf: leaf if is_numeric(leaf) else None, output)


def _as_arrays(output: PyTree) -> PyTree:
    """Copies, since a function may use its buffers again."""

    def convert(leaf: PyTree) -> PyTree:
        if not (isinstance(leaf, int | float | complex | list) or hasattr(leaf, "__array__")):
            return leaf
        try:
            array = np.array(leaf.detach().cpu().numpy() if hasattr(leaf, "detach") else leaf)
        except (TypeError, ValueError):  # Such as a ragged list.
            return leaf
        return array if is_numeric(array) else leaf

    return jax.tree.map(convert, output, is_leaf=is_array_like)


def _copy(leaf: Array) -> Array:
    is_plain = isinstance(leaf, np.ndarray | np.number | np.bool_ | jax.Array) and not is_key(leaf)
    return np.array(leaf) if is_plain else leaf


def _stack(*rows: Array) -> Array:
    return jax.numpy.stack(rows) if is_key(rows[0]) else np.stack(rows)


def _key(x: PyTree) -> bytes:
    digest = hashlib.blake2b()
    for leaf in jax.tree.leaves(x):
        array = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        digest.update(f"{array.shape}".encode() + array.tobytes())
    return digest.digest()


def _size(answer: Answer) -> int:
    return _ENTRY_BYTES + sum(getattr(a, "nbytes", 0) for a in jax.tree.leaves(answer.output))
