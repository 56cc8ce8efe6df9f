"""Keeps the calls of a PyTorch module from changing it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch

from jfuzz._core.types import PyTree


class State:
    """What a call may change in modules: their buffers, and weights such as a `max_norm` table."""

    def __init__(self) -> None:
        self._tensors: list[tuple[torch.nn.Module, str, torch.Tensor]] = []
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def noting(self, root: Callable[..., PyTree]) -> Iterator[None]:
        """Finds them in a first call, which may reach modules through a closure, and undoes it."""
        saved: dict[tuple[torch.nn.Module, str], tuple[torch.Tensor, torch.Tensor, int]] = {}

        def save(module: torch.nn.Module, args: object = ()) -> None:
            for part in module.modules():
                own = *part.named_parameters(recurse=False), *part.named_buffers(recurse=False)
                for name, a in own:
                    if (part, name) not in saved:
                        saved[part, name] = a, a.detach().clone(), a._version

        if isinstance(owner := getattr(root, "__self__", root), torch.nn.Module):
            save(owner)
        try:
            with torch.nn.modules.module.register_module_forward_pre_hook(save):
                yield
        finally:
            for (module, name), (a, copy, version) in saved.items():
                if a._version != version or not isinstance(a, torch.nn.Parameter):
                    setattr(module, name, a)
                    a.data.copy_(copy)
                    self._tensors.append((module, name, a))

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """The call works on copies."""
        with self._lock:
            originals = [a.data for _, _, a in self._tensors]
            for _, _, a in self._tensors:
                a.data = a.data.clone()
            try:
                yield
            finally:
                for (module, name, a), original in zip(self._tensors, originals):
                    a.data = original
                    setattr(module, name, a)
