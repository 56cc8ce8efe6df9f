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

from jfuzz._core.settings import users_errstate
from jfuzz._core.trees import WIDE_DTYPES
from jfuzz._core.types import Array, InputError, PyTree, is_key
from jfuzz._frontends import arguments
from jfuzz._frontends.host import callee, faults, outputs
from jfuzz._frontends.host.function import Function, HostFunction, without_jax
from jfuzz._frontends.target import CALLING_ADVICE, Target

if TYPE_CHECKING:
    from jfuzz._frontends.host.workers import Workers

Stops = Callable[[], bool]
_MEMORY_BYTES, _ENTRY_BYTES = 64 << 20, 1 << 10


class Answer(NamedTuple):
    """The output is as `outputs.read` leaves it."""

    output: PyTree
    fault: faults.Fault | None = None


class Caller:
    """For one function, and the params of one search."""

    def __init__(self, function: HostFunction, session: Session, batched: bool) -> None:
        self.function, self.session, self.batched = function, session, batched
        self.first = () if session.params is None else (without_jax(session.params),)
        self.callee = callee.Callee(function.__wrapped__, self.first, users_errstate())
        self.unpacking: arguments.Unpacking | None = None
        self._memory = cachetools.LRUCache[bytes, Answer](_MEMORY_BYTES, _size)
        self._workers: Workers | None = None

    def answers(
        self, examples: Sequence[PyTree], stops: Stops, afresh: bool = False
    ) -> list[Answer | None]:
        """None for those that it didn't get to before `stops()`."""
        keys = [*map(_key, examples)]
        known = {key: None if afresh else self._memory.get(key) for key in keys}
        new = {key: self._as_given(x) for key, x in zip(keys, examples) if known[key] is None}
        if new and not self.unpacking:
            key = next(iter(new))
            self.unpacking, known[key] = self._first_call(new.pop(key))
        if new and self.unpacking:
            known |= zip(new, self._call(self.unpacking, [*new.values()], stops))
        for key, answer in known.items():
            if answer and _size(answer) <= _MEMORY_BYTES:
                self._memory[key] = answer
        return [known[key] for key in keys]

    def _as_given(self, x: PyTree) -> PyTree:
        """In the dtypes that the user gave."""
        leaves, structure = jax.tree.flatten(x)
        dtypes = self.session.widened or [None] * len(leaves)
        copies = [a if is_key(a) else np.array(a, dtype) for a, dtype in zip(leaves, dtypes)]
        return jax.tree.unflatten(structure, copies)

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
                answers += map(
                    Answer, outputs.rows_of(answer.output, len(group), self.function.__name__)
                )
            elif answer and len(group) > 1:  # Only the rows that fail alone are to blame.
                answers += [self._call(way, [x], stops)[0] for x in group]
            else:
                answers += [answer] * len(group)
        return answers

    def _send(
        self, way: arguments.Unpacking, inputs: list[PyTree], stops: Stops
    ) -> list[Answer | None]:
        spell = way._replace(params=False).call
        requests = [spell((), x, lambda *args, **named: (way.params, args, named)) for x in inputs]
        with jax.enable_x64(self.session.users_x64):
            if self.function.workers:
                return self._in_workers(requests, stops)
            return [None if stops() else self._here(request) for request in requests]

    def _in_workers(self, requests: list[callee.Request], stops: Stops) -> list[Answer | None]:
        from jfuzz._frontends.host.workers import Workers  # Not needed at `import jfuzz`.

        self._workers = self._workers or Workers(self.function, self.callee)
        endings = self._workers.endings(requests, stops)
        return [ending and self._answer(*ending) for ending in endings]

    def _here(self, request: callee.Request) -> Answer:
        try:
            output, raised = callee.attempt(self.callee, request)
        except SystemExit as error:
            if error.code:
                raise
            # With code 0, a search that was cut short would look like one that passed.
            raise SystemExit(
                f"{self.function.__name__} exits the program during the search. To make that a "
                "finding, pass workers=1 to jfuzz.on_host."
            ) from error
        return self._answer(output, raised and faults.of_exception(raised))

    def _answer(self, output: object, fault: faults.Fault | None) -> Answer:
        return Answer(outputs.read(output, self.session.unread), fault)

    def close(self) -> None:
        if self._workers:
            self._workers.close()


class Session(NamedTuple):
    """What the host functions of one `run`, `replay` or `explain` share."""

    params: PyTree
    users_x64: bool
    widened: tuple[str, ...]  # The dtype of each leaf as given, if the search has narrower ones.
    unread: set[str]  # The types in outputs whose numbers can't be seen.
    callers: dict[int, Caller]  # By the id of the function, which each keeps alive.
    closing: contextlib.ExitStack


_session: contextvars.ContextVar[Session] = contextvars.ContextVar("host functions")


@contextlib.contextmanager
def hosting(fn: Function, params: PyTree, dtypes: Sequence[str] = ()) -> Iterator[None]:
    """Host functions can be called in this block, and their workers end with it.

    They get the leaves of an example in the `dtypes`, even if JAX's 64-bit types are off. For a
    host `fn`, the block then has those types on. A traced `fn` is searched in the narrow types
    that it would get from `jax.jit`, and its references get the same values in the wide ones.
    """
    users_x64, is_host = jax.enable_x64.value, isinstance(fn, HostFunction)
    would_narrow = not users_x64 and not WIDE_DTYPES.isdisjoint(dtypes)
    widened = tuple(dtypes) if would_narrow and not is_host else ()
    with contextlib.ExitStack() as closing:
        session = Session(params, users_x64, widened, set(), {}, closing)
        closing.callback(_session.reset, _session.set(session))
        if would_narrow and is_host:
            closing.enter_context(jax.enable_x64(True))
        yield


def dtypes_of(example: PyTree) -> tuple[str, ...]:
    return tuple(str(leaf.dtype) for leaf in jax.tree.leaves(example))


def caller_of(target: Target) -> Caller:
    """A function that `on_host` has not marked is called in this process."""
    session = _session.get()
    if id(fn := target.fn) not in session.callers:
        function = fn if isinstance(fn, HostFunction) else HostFunction(fn)
        session.callers[id(fn)] = Caller(function, session, target.batched)
        session.closing.callback(session.callers[id(fn)].close)
    return session.callers[id(fn)]


def known_caller(fn: Function) -> Caller | None:
    """If `fn` has been called on the host in this block."""
    session = _session.get(None)
    return session.callers.get(id(fn)) if session else None


def unread_types() -> list[str]:
    """Those in the outputs of this block whose numbers can't be seen."""
    session = _session.get(None)
    return sorted(session.unread) if session else []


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
    numbers = outputs.numbers_of(answer.output)
    return _ENTRY_BYTES + sum(a.nbytes for a in jax.tree.leaves(numbers))
