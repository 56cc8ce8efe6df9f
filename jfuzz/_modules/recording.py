"""Finds the public functions of a module, and keeps a few of the calls that tests make of each."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jfuzz._core.settings import is_own_work
from jfuzz._core.types import Array, PyTree, first_line, is_inexact, is_key, is_traced

# Enough to tell a simplex from chance, and few enough that the tests hardly slow down.
_TESTS, _CALLS_PER_TEST, _ROWS_OF_A_VMAP = 16, 8, 4
_MOST_ELEMENTS = 2**18  # Of one call. All the calls of a function then fit in 128 MB of float32.
_UNBOUND = staticmethod, classmethod
# By function, the pickled calls of each test and the reasons, in types that xdist can send.
Packed = dict[str, tuple[dict[str, bytes], list[str]]]


class Function(NamedTuple):
    """`owner` is the class of a method, and otherwise the module."""

    name: str
    owner: object
    original: Callable[..., PyTree]


@dataclasses.dataclass(frozen=True)
class Call:
    """The flattened dict of a call's arguments, by their names."""

    structure: jax.tree_util.PyTreeDef
    leaves: list[PyTree]
    places: list[tuple[str, str]]  # For each leaf, its argument and its path inside that.
    positional: list[str]
    numbers: list[int]  # The leaves that were Python's numbers until `jit` traced them.
    is_x64: bool


@dataclasses.dataclass
class Record:
    """What the tests did with one function."""

    by_test: dict[str, list[Call]] = dataclasses.field(default_factory=dict)
    reasons: set[str] = dataclasses.field(default_factory=set)  # Why calls were left out.

    @property
    def calls(self) -> list[Call]:
        return [call for test in sorted(self.by_test) for call in self.by_test[test]]

    @property
    def is_empty(self) -> bool:
        return not (self.by_test or self.reasons)

    def wants(self, test: str) -> bool:
        return len(self.by_test) < _TESTS or test <= max(self.by_test)

    def add(self, test: str, calls: list[Call]) -> None:
        """The tests with the least digests stay, whichever process ran them and in any order."""
        self.by_test[test] = [*self.by_test.get(test, []), *calls][:_CALLS_PER_TEST]
        if len(self.by_test) > _TESTS:
            del self.by_test[max(self.by_test)]


def is_numeric(leaf: object) -> bool:
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return False
    return is_key(leaf) or jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool


def public_functions(module: types.ModuleType) -> Iterator[Function]:
    """With the public methods that its public classes define."""
    package = module.__name__.partition(".")[0]
    for name, value in list(vars(module).items()):
        if not (_is_in(package, value) and _is_public(module, name, value)):
            continue
        path = f"{module.__name__}.{name}"
        if inspect.isclass(value):
            for method, held in vars(value).items():
                function = held.__func__ if isinstance(held, _UNBOUND) else held
                is_public = method == "__call__" or not method.startswith("_")
                if is_public and inspect.isfunction(function) and _is_in(package, function):
                    yield Function(f"{path}.{method}", value, function)
        elif _is_function(value):
            yield Function(path, module, value)


def _home(value: object) -> str:
    defined = value.func if isinstance(value, functools.partial) else value
    return str(getattr(defined, "__module__", ""))


def _is_in(module: str, value: object) -> bool:
    return f"{_home(value)}.".startswith(f"{module}.")


def _is_public(module: types.ModuleType, name: str, value: object) -> bool:
    """Without `__all__`, what it imports from another public module doesn't count."""
    if hasattr(module, "__all__"):
        return name in module.__all__
    return not name.startswith("_") and (_is_in(module.__name__, value) or "._" in _home(value))


def _is_function(value: object) -> bool:
    """Also under `jit`, `custom_jvp` or `partial`. A model can be called too, but is data."""
    return callable(value) and (
        isinstance(value, functools.partial) or inspect.isfunction(inspect.unwrap(value))
    )


class Recorder:
    """Puts a recording wrapper in the place of each function, until `stop`."""

    def __init__(self, functions: Sequence[Function]) -> None:
        self.records: dict[str, Record] = collections.defaultdict(Record)
        self._test, self._is_on = "", True
        self._attempts: collections.Counter[str] = collections.Counter()
        self._wrapped = [(function, self._wrapper(function)) for function in functions]
        self._replace({id(function.original): wrapper for function, wrapper in self._wrapped})

    def begin(self, test: str) -> None:
        jax.effects_barrier()  # Compiled calls of the last test may still be on their way.
        self._test = hashlib.sha256(test.encode(errors="replace")).hexdigest()
        self._attempts.clear()

    def stop(self) -> None:
        if self._is_on:
            jax.effects_barrier()
            self._is_on = False
            self._replace({id(wrapper): function.original for function, wrapper in self._wrapped})
            jax.clear_caches()  # The traces that `jit` keeps still record.

    def packed(self) -> Packed:
        packed: Packed = {}
        for name, record in self.records.items():
            pickles = {}
            for test, calls in record.by_test.items():
                with self._guarded(name):
                    pickles[test] = cloudpickle.dumps(calls)
            packed[name] = pickles, sorted(record.reasons)
        return packed

    def merge(self, packed: Packed) -> None:
        for name, (pickles, reasons) in packed.items():
            self.records[name].reasons.update(reasons)
            for test, calls in pickles.items():
                with self._guarded(name):
                    self.records[name].add(test, cloudpickle.loads(calls))

    def _replace(self, replacements: dict[int, Callable[..., PyTree]]) -> None:
        """Under every name, since tests often import a function from where it is defined."""
        modules = [m for m in list(sys.modules.values()) if type(m) is types.ModuleType]
        for owner in {*modules, *(function.owner for function, _ in self._wrapped)}:
            for name, value in list(vars(owner).items()):
                if id(value) in replacements:
                    setattr(owner, name, replacements[id(value)])
                elif type(value) in _UNBOUND and id(value.__func__) in replacements:
                    setattr(owner, name, type(value)(replacements[id(value.__func__)]))

    def _wrapper(self, function: Function) -> Callable[..., PyTree]:
        name, _, original = function

        @functools.wraps(original)
        def recording(*args: object, **kwargs: object) -> PyTree:
            __tracebackhide__ = True
            call = None
            if self._is_on and not is_own_work() and self._wants(name):
                with self._guarded(name):
                    call = _copied(original, args, kwargs)
            output = original(*args, **kwargs)
            if call:
                with self._guarded(name):
                    self._send(name, call, output)
            return output

        for attribute in set(dir(original)) - set(dir(recording)):  # Such as `lower` of a `jit`.
            if not attribute.startswith("__"):
                setattr(recording, attribute, getattr(original, attribute))
        return recording

    def _wants(self, name: str) -> bool:
        return self._attempts[name] < _CALLS_PER_TEST and self.records[name].wants(self._test)

    @contextlib.contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        """The user's test must not fail because its call can't be kept."""
        try:
            yield
        except Exception as error:
            reason = f"its call can't be recorded ({type(error).__name__}: {first_line(error)})"
            self.records[name].reasons.add(reason)

    def _send(self, name: str, call: Call, output: PyTree) -> None:
        self._attempts[name] += 1
        results = [a for a in jax.tree.leaves(output) if isinstance(a, jax.Array)]
        arrays = [*filter(is_numeric, call.leaves), *filter(is_inexact, results)]
        if not results:  # It may save or print, and must not be called again.
            self.records[name].reasons.add("it returns no JAX array")
        elif sum(a.size for a in arrays) > _MOST_ELEMENTS:
            self.records[name].reasons.add(f"its calls have over {_MOST_ELEMENTS:,} elements")
        else:
            # A callback that held a tracer would leak it.
            places = [n for n, leaf in enumerate(call.leaves) if is_numeric(leaf)]
            others = [None if is_numeric(leaf) else leaf for leaf in call.leaves]
            rest = dataclasses.replace(call, leaves=others)
            keep = functools.partial(self._keep, name, rest, places)
            if is_traced(arrays):
                _send_p.bind(*arrays, keep=keep)
            else:
                keep(*arrays)

    def _keep(self, name: str, call: Call, places: list[int], *arrays: Array) -> None:
        with self._guarded(name), jax.transfer_guard("allow"):
            values = [a if is_key(a) else np.array(a) for a in arrays]
            if not all(np.isfinite(a).all() for a in values if is_inexact(a)):
                self.records[name].reasons.add("its calls take or give a NaN or an infinity")
                return
            by_place = {n: a.item() if n in call.numbers else a for n, a in zip(places, values)}
            leaves = [by_place.get(n, leaf) for n, leaf in enumerate(call.leaves)]
            self.records[name].add(self._test, [dataclasses.replace(call, leaves=leaves)])


def _copied(
    function: Callable[..., PyTree], args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
) -> Call:
    """Before the call, which may donate its arrays or change them."""
    # A decorator may take other arguments than the signature that it shows.
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL and p.name not in kwargs]
    names = [*names, *(f"args[{n}]" for n in range(len(names), len(args)))][: len(args)]
    found, structure = jax.tree.flatten_with_path(dict(zip(names, args), **kwargs))
    leaves = [leaf for _, leaf in found]
    places = [(p[0].key, jax.tree_util.keystr(p[1:], simple=True, separator=".")) for p, _ in found]
    numbers = [n for n, a in enumerate(leaves) if is_traced(a) and a.weak_type and not a.ndim]
    if len(numbers) == sum(map(is_numeric, leaves)):  # They are the input, as in `grad(f)(1.0)`.
        numbers = []
    with jax.transfer_guard("allow"):
        leaves = [_copy(a) for a in leaves]
    return Call(structure, leaves, places, names, numbers, jax.config.read("jax_enable_x64"))


def _copy(leaf: PyTree) -> PyTree:
    if is_numeric(leaf) and is_key(leaf):
        return jax.random.clone(leaf)  # Recording it must not count as a reuse.
    if not is_numeric(leaf) or is_traced(leaf) or leaf.size > _MOST_ELEMENTS:
        return leaf
    return np.array(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))


# `jax.debug.callback`, but for a few rows of a `vmap`. That makes a callback for each row, so a
# test with 100,000 samples would never finish compiling.
_send_p = Primitive("jfuzz_record")
_send_p.multiple_results = True


def _send_all(*arrays: Array, keep: Callable[..., None]) -> list[Array]:
    jax.debug.callback(keep, *arrays)
    return []


def _send_rows(
    arrays: Sequence[Array], axes: Sequence[int | None], *, keep: Callable[..., None]
) -> tuple[list[Array], list[int]]:
    rows = next(a.shape[axis] for a, axis in zip(arrays, axes) if axis is not None)
    for row in np.linspace(0, rows - 1, min(rows, _ROWS_OF_A_VMAP), dtype=int).tolist():
        picked = (
            a if axis is None else lax.index_in_dim(a, row, axis, keepdims=False)
            for a, axis in zip(arrays, axes)
        )
        _send_p.bind(*picked, keep=keep)
    return [], []


_EFFECTS = jax.make_jaxpr(lambda: _send_all(keep=print))().effects
_send_p.def_impl(_send_all)
_send_p.def_effectful_abstract_eval(lambda *arrays, keep: ([], _EFFECTS))
mlir.register_lowering(_send_p, mlir.lower_fun(_send_all, multiple_results=True), cacheable=False)
batching.primitive_batchers[_send_p] = _send_rows
ad.primitive_jvps[_send_p] = lambda arrays, _, keep: (_send_p.bind(*arrays, keep=keep), [])
ad.primitive_transposes[_send_p] = lambda _, *arrays, keep: [None] * len(arrays)
