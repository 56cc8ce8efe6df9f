"""A PyTorch module or callable as an operation of a JAX program, which can run in float64 too.

For float64, each of PyTorch's operations has its operands widened as it is dispatched. So the
module is not changed, and casts inside it are widened as well.
"""

from __future__ import annotations

import functools
import os
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from jfuzz._core.types import (
    Array,
    Frame,
    InputError,
    PyTree,
    Site,
    is_float,
    is_inexact,
    shapes_of,
)
from jfuzz._jaxpr.origins import is_library
from jfuzz._jaxpr.running.precision import cast
from jfuzz._jaxpr.running.torch_state import State

# By its id: a parameter, the version of its values, and those in float64.
WideWeights = dict[int, tuple[torch.Tensor, Hashable, torch.Tensor]]
Observer = Callable[[str, torch.Tensor], None]
_COPYING = frozenset(
    "clone _to_copy copy_ cat stack embedding index index_select gather where".split()
)
_SAMPLED = (
    1024  # Elements of a weight, that show a change through `.data`, which counts no version.
)
_TORCH = os.path.dirname(torch.__file__)


class TorchFunction:
    """It gets the example alone, since a module holds its own weights."""

    takes_no_params = True

    def __init__(self, module: Callable[..., PyTree]) -> None:
        self.module = module
        self.__name__ = getattr(module, "__name__", type(module).__name__)
        self._calls: dict[Hashable, _Call] = {}
        self._weights: WideWeights = {}

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, (args, kwargs)))
        if (key := (structure, *shapes_of(leaves))) not in self._calls:
            self._calls[key] = _Call(self.module, structure, shapes_of(leaves), self._weights)
        forward = self._calls[key]
        backward = _Backward(forward)

        @jax.custom_vjp
        def call(*leaves: Array) -> list[Array]:
            return forward.traced(leaves)

        def pull_back(leaves: Sequence[Array], cotangents: Sequence[Array]) -> tuple[Array, ...]:
            slopes = iter(backward.traced([*leaves, *filter(is_inexact, cotangents)]))
            return tuple(next(slopes) if is_inexact(a) else None for a in leaves)

        call.defvjp(lambda *leaves: (call(*leaves), leaves), pull_back)
        return jax.tree.unflatten(forward.returned, call(*leaves))


class _Callback:
    """A `Widenable` callback, from and to flat lists of arrays."""

    module: Callable[..., PyTree]
    shapes: list[jax.ShapeDtypeStruct]
    weights: WideWeights

    def run(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        raise NotImplementedError

    def traced(self, args: Sequence[Array]) -> list[Array]:
        return jax.pure_callback(self, self.shapes, *args, vmap_method="sequential")

    def __call__(self, *args: Array) -> list[np.ndarray]:
        return [a.astype(like.dtype) for a, like in zip(self.results(args), self.shapes)]

    def results(self, args: Sequence[Array]) -> list[np.ndarray]:
        weights = self.module.parameters() if isinstance(self.module, torch.nn.Module) else ()
        dtype = next((w.dtype for w in weights if w.is_floating_point()), None)
        return [*map(_array, self.run([_tensor(a, dtype) for a in args]))]

    def in_float64(
        self, args: Sequence[Array], noise: Array, salt: Array, parts_ties: Array
    ) -> list[Array]:
        """The numbers travel as bits, as JAX narrows what a callback takes and returns."""
        operands = [*args, noise, salt, jnp.uint8(parts_ties)]
        given = shapes_of(operands)
        wide = [jax.eval_shape(functools.partial(cast, dtype=np.float64), a) for a in self.shapes]

        def one_row(*bits: bytes) -> list[np.ndarray]:
            *arrays, share, seed, apart = map(
                _from_bits, (np.frombuffer(b, np.uint8) for b in bits), given
            )
            mode = _InFloat64(self.weights, float(share), int(seed.view(np.int64)), bool(apart))
            tensors = [mode.as_given(_tensor(a)) for a in arrays]
            with mode, _WideOperands(mode):
                results = self.run(tensors)
            return [_bits(_array(a).astype(like.dtype)) for a, like in zip(results, wide)]

        def on_host(*bits: Array) -> list[np.ndarray]:
            """A batch is filled up with copies, and those run once."""
            arrays, once, lanes = (
                [*map(np.asarray, bits)],
                functools.cache(one_row),
                bits[0].shape[:-1],
            )
            rows = [once(*(a[lane].tobytes() for a in arrays)) for lane in np.ndindex(lanes)]
            return [np.stack(column).reshape(*lanes, len(column[0])) for column in zip(*rows)]

        shapes = [jax.eval_shape(_bits, like) for like in wide]
        packed = (_bits(jnp.asarray(a)) for a in operands)
        results = jax.pure_callback(on_host, shapes, *packed, vmap_method="broadcast_all")
        return [*map(_from_bits, results, wide)]

    def intermediates(self, args: Sequence[Array]) -> Iterator[tuple[Site, np.ndarray]]:
        found: list[tuple[Site, np.ndarray]] = []
        modules = self.module.named_modules() if isinstance(self.module, torch.nn.Module) else ()
        names = {id(module): name for name, module in modules}

        def observe(operation: str, result: torch.Tensor) -> None:
            found.append((_site(operation, names), _array(result).copy()))

        with (mode := _InFloat64(self.weights, observe=observe)), _WideOperands(mode):
            self.run([*map(_tensor, args)])
        return iter(found)


class _Call(_Callback):
    def __init__(
        self,
        module: Callable[..., PyTree],
        structure: PyTree,
        like: list[jax.ShapeDtypeStruct],
        weights: WideWeights,
    ) -> None:
        self.module, self.structure, self.like, self.weights = module, structure, like, weights
        rng = np.random.default_rng(0)
        trial = [rng.uniform(0.1, 1, a.shape).astype(a.dtype) for a in like]
        self.state = State()
        with torch.random.fork_rng([]):
            with self.state.noting(module):
                first = self.results(trial)
            second = self.results(trial)
        self.shapes = shapes_of(first)
        if not all(a.tobytes() == b.tobytes() for a, b in zip(first, second)):
            raise InputError(
                "The PyTorch module gives different results for one input, so nothing can be "
                "compared with it. To switch dropout off, pass module.eval()."
            )

    def run(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        with torch.set_grad_enabled(any(a.requires_grad for a in tensors)), self.state.kept():
            # A module may change its input in place.
            args, kwargs = jax.tree.unflatten(self.structure, [a.clone() for a in tensors])
            output = self.module(*args, **kwargs)
        leaves, self.returned = jax.tree.flatten(_tensors_in(output))
        return leaves


class _Backward(_Callback):
    """From the arguments and the cotangents, to the gradients of the float arguments."""

    def __init__(self, forward: _Call) -> None:
        self.forward, self.module, self.weights = forward, forward.module, forward.weights
        self.shapes = [*filter(is_inexact, forward.like)]

    def run(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        args, cotangents = tensors[: len(self.forward.like)], tensors[len(self.forward.like) :]
        floats = [a.requires_grad_() for a in args if _is_inexact(a)]
        outputs = filter(_is_inexact, self.forward.run(args))
        with torch.enable_grad():
            total = sum((y * g.conj()).real.sum() for y, g in zip(outputs, cotangents))
        return [*torch.autograd.grad(total, floats, materialize_grads=True)]


class _InFloat64(TorchDispatchMode):
    """With `noise`, each result moves by that share of itself, as `Perturbation` moves JAX's."""

    def __init__(
        self,
        weights: WideWeights,
        noise: float = 0.0,
        salt: int = 1,
        parts_ties: bool = False,
        observe: Observer | None = None,
    ) -> None:
        super().__init__()
        self.weights, self.noise, self.salt, self.observe = weights, noise, salt, observe
        self.parts_ties, self.is_paused = parts_ties, False

    def as_given(self, a: torch.Tensor) -> torch.Tensor:
        return self._moved(a, self.noise) if self.parts_ties and a.is_floating_point() else a

    def __torch_dispatch__(
        self, func: PyTree, types: object, args: PyTree = (), kwargs: PyTree = None
    ) -> PyTree:
        if self.is_paused:
            return func(*args, **kwargs or {})
        args, kwargs = jax.tree.map(self.widened, (args, kwargs or {}))
        if (
            not any(isinstance(a, torch.Tensor) for a in jax.tree.leaves(args))
            and kwargs.get("dtype") is None
        ):
            made = func(*args, **kwargs)
            is_float = isinstance(made, torch.Tensor) and made.is_floating_point()
            return func(*args, **kwargs | {"dtype": torch.float64}) if is_float else made
        results = jax.tree.map(self.widened, func(*args, **kwargs))
        name = func.overloadpacket.__name__
        if name not in _COPYING and not func.is_view:
            for result in filter(_is_inexact, jax.tree.leaves(results)):
                if self.observe:
                    self.observe(name, result)
                if self.noise and result.is_floating_point():
                    result.copy_(self._moved(result, self.noise))
        return results

    def widened(self, a: PyTree) -> PyTree:
        if isinstance(a, torch.dtype):
            return (
                torch.promote_types(a, torch.float64) if a.is_floating_point or a.is_complex else a
            )
        if not _is_inexact(a) or (dtype := self.widened(a.dtype)) == a.dtype:
            return a
        if not isinstance(a, torch.nn.Parameter):  # A table that was computed in its own dtype.
            is_moved = self.noise and a.is_floating_point()
            return self._moved(a.to(dtype), torch.finfo(a.dtype).eps) if is_moved else a.to(dtype)
        version = a._version, a.data_ptr(), float(a.detach().ravel()[:_SAMPLED].abs().sum())
        if self.weights.get(id(a), (a, None))[1] != version:
            self.weights[id(a)] = a, version, a.detach().to(dtype)
        return self.weights[id(a)][2]

    def _moved(self, a: torch.Tensor, share: float) -> torch.Tensor:
        bits = a.contiguous().view(torch.int64)
        if self.parts_ties:
            bits = bits + torch.arange(a.numel()).reshape(a.shape) ** 2
        fraction = ((bits ^ (bits >> 32)) * self.salt).double() * 2.0**-63
        return a * (1 + share * (fraction + fraction.sign()))


class _WideOperands(TorchFunctionMode):
    """Convolutions and recurrent layers compare their operands' dtypes before any dispatch."""

    def __init__(self, mode: _InFloat64) -> None:
        super().__init__()
        self.mode = mode

    def __torch_function__(
        self, func: PyTree, types: object, args: PyTree = (), kwargs: PyTree = None
    ) -> PyTree:
        self.mode.is_paused = True
        args, kwargs = jax.tree.map(self.mode.widened, (args, kwargs or {}))
        self.mode.is_paused = False
        return func(*args, **kwargs)


def _site(operation: str, names: dict[int, str]) -> Site:
    """The innermost module, and the user's innermost line or failing that a module's."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())][::-1]
    ours = [n for n, frame in enumerate(frames) if frame.f_code is _Call.run.__code__]
    inside = [
        frame
        for frame in frames[ours[-1] + 1 if ours else len(frames) :]
        if frame.f_code.co_filename != __file__
    ]
    forwards = [frame for frame in inside if frame.f_code.co_name == "forward"]
    lines = [
        frame
        for frame in inside
        if not frame.f_code.co_filename.startswith(_TORCH)
        and not is_library(frame.f_code.co_filename)
    ] or forwards
    place = (
        Frame.at(lines[-1].f_code.co_filename, lines[-1].f_lineno)
        if lines
        else Frame("<torch>", 0, "")
    )
    module = names.get(id(forwards[-1].f_locals.get("self")), "") if forwards else ""
    return Site(operation, place.file, place.line, module, source=place.source)


def _is_inexact(a: object) -> bool:
    return isinstance(a, torch.Tensor) and (a.is_floating_point() or a.is_complex())


def _tensors_in(output: PyTree) -> PyTree:
    """Plain containers, with None for what isn't a tensor, such as a cache."""
    if isinstance(output, Mapping):
        return {name: _tensors_in(part) for name, part in output.items()}
    if isinstance(output, tuple | list):
        return (list if isinstance(output, list) else tuple)(map(_tensors_in, output))
    return output if isinstance(output, torch.Tensor) else None


def _tensor(a: Array, float_dtype: torch.dtype | None = None) -> torch.Tensor:
    """Integers become int64, which PyTorch's lookups and losses ask for."""
    a = np.asarray(a)
    if a.dtype == jnp.bfloat16:
        return torch.tensor(a.astype(np.float32), dtype=float_dtype or torch.bfloat16)
    return torch.tensor(
        a, dtype=float_dtype if is_float(a) else torch.int64 if a.dtype.kind == "i" else None
    )


def _array(a: torch.Tensor) -> np.ndarray:
    if a.dtype == torch.bfloat16:
        return a.float().numpy(force=True).astype(jnp.bfloat16)
    return a.numpy(force=True)


def _bits(a: Array) -> Array:
    return a.ravel().view(np.uint8)


def _from_bits(bits: Array, like: jax.ShapeDtypeStruct) -> Array:
    return bits.view(like.dtype).reshape(like.shape)
