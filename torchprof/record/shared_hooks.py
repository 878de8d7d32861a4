"""The hooks that both the engine and a sampler's search for steps need, each at its own times."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from torchprof import _core
from torchprof.record.patches import harmless, patch, untraced

Listener = Callable[[Any], None]


class SharedHook:
    """It is in place while anyone listens. The caller has the engine's turn."""

    def __init__(self, install: Callable[[ExitStack, Listener], None]) -> None:
        self._install = install
        self._listeners: tuple[Listener, ...] = ()
        self._installed = ExitStack()

    def listen(self, undo: ExitStack, listener: Listener) -> None:
        """The newest comes first, so the engine hears of a step before a sampler stops it."""
        self._listeners = (listener, *self._listeners)
        undo.callback(self._leave, listener)
        if len(self._listeners) == 1:
            self._install(self._installed, harmless(self._tell))

    def _leave(self, leaving: Listener) -> None:
        self._listeners = tuple(other for other in self._listeners if other is not leaving)
        if not self._listeners:
            self._installed.close()

    def _tell(self, subject: object) -> None:
        for listener in self._listeners:
            listener(subject)


def module_call() -> Callable[..., Any]:
    call_impl = nn.Module._call_impl
    while hasattr(call_impl, "__wrapped__"):  # another tool's patch, which calls the real one
        call_impl = call_impl.__wrapped__
    return call_impl


def _watch_modules(undo: ExitStack, before_call: Listener) -> None:
    _core.watch_modules(module_call(), before_call)
    undo.callback(_core.unwatch_modules)


def _hook_optimizers(undo: ExitStack, after_step: Listener) -> None:
    """torch wraps a class's step when the first of its optimizers is made. The wrapper's call
    of it is one that no version of Python inlines."""

    def hooked(step: Any) -> Any:
        if inspect.isfunction(step):
            _core.hook_optimizer(step, after_step)
        return step

    undo.callback(_core.unhook_optimizers)
    classes = [Optimizer]
    for known in classes:
        classes += known.__subclasses__()
        if getattr(known.step, "hooked", False):
            hooked(getattr(known.step, "__wrapped__", None))
    patch(
        undo,
        Optimizer,
        "profile_hook_step",
        lambda wrap: staticmethod(untraced(lambda step: wrap(hooked(step)))),
    )


def _hook_captures(undo: ExitStack, note: Listener) -> None:
    """Tells whether the calling thread may be capturing a graph."""

    def noting(begins: bool, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def noted(*args: Any, **kwargs: Any) -> Any:
            note(True)
            capturing = False
            try:
                result = method(*args, **kwargs)
                capturing = begins
                return result
            finally:
                note(capturing)

        return noted

    patch(undo, torch.cuda.CUDAGraph, "capture_begin", functools.partial(noting, True))
    patch(undo, torch.cuda.CUDAGraph, "capture_end", functools.partial(noting, False))


CAPTURES = SharedHook(_hook_captures)
OUTERMOST_CALLS = SharedHook(_watch_modules)
OPTIMIZER_STEPS = SharedHook(_hook_optimizers)
