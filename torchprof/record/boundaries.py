"""Finds where steps end while the engine is off, and where it is safe to start or stop it."""

import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from enum import IntEnum
from typing import Any

import torch
from torch import nn

from torchprof.record import compilation, cuda
from torchprof.record.engine import ENGINE
from torchprof.record.modules import made_by_compiler
from torchprof.record.shared_hooks import CAPTURES, OPTIMIZER_STEPS, OUTERMOST_CALLS


class Source(IntEnum):
    """The engine ranks them alike while it runs, in csrc/core/recording.c."""

    MODULE = 0
    OPTIMIZER = 1
    CALLER = 2


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _compile_lock() -> Any:
    return getattr(sys.modules.get(compilation.COMPILER), "compile_lock", None)


def _any_thread_compiles() -> bool:
    lock = _compile_lock()
    if lock is None:
        return False
    if lock._is_owned() or not lock.acquire(blocking=False):
        return True
    lock.release()
    return False


def _nobody() -> None:
    return None


class Boundaries:
    """Calls `on_step` at the end of each step, and `on_rewind` just before the first one from a
    stronger source. Weaker sources are then no longer watched.

    A module's step ends just before its next call: only then is it known that no backward follows.
    """

    def __init__(self, on_step: Callable[[], None], on_rewind: Callable[[], None]) -> None:
        self._on_step, self._on_rewind = on_step, on_rewind
        self._source = Source.MODULE
        self._maker: Callable[[], object] = _nobody
        self._watching = {Source.MODULE: ExitStack(), Source.OPTIMIZER: ExitStack()}
        self._captures: set[int] = set()  # the threads that are in one
        self.calls_seen = 0  # of modules and optimizers
        self.step_is_open = False  # a module's, which a stop ends too

    def watch(self, undo: ExitStack) -> None:
        for source, hook, listener in (
            (Source.MODULE, OUTERMOST_CALLS, self._before_module),
            (Source.OPTIMIZER, OPTIMIZER_STEPS, self._after_optimizer),
        ):
            if source >= self._source:
                hook.listen(undo.enter_context(self._watching[source]), listener)
        self.step_is_open = False
        self._captures.clear()
        CAPTURES.listen(undo, self._note_capture)

    def _note_capture(self, capturing: bool) -> None:
        """CUDA tells a thread only of its own capture, and waiting for the GPU breaks anyone's."""
        with ENGINE.turn():
            (self._captures.add if capturing else self._captures.discard)(threading.get_ident())

    def obstacle(self) -> str | None:
        """What keeps a window from starting or ending here."""
        if _in_backward():
            return "a backward pass"
        if _any_thread_compiles():
            return "a compile"
        if self._captures or (ENGINE.cuda_ready and cuda.is_capturing()):
            return "a graph capture"
        return None

    def _take_over(self, source: Source) -> None:
        with ENGINE.turn():
            if source > self._source:
                self._source, self._maker, self.step_is_open = source, _nobody, False
                for weaker, watching in self._watching.items():
                    if weaker < source:
                        watching.close()
                self._on_rewind()

    def step(self) -> None:
        if self._source is not Source.CALLER:
            self._take_over(Source.CALLER)
        self._on_step()

    def _after_optimizer(self, optimizer: object) -> None:
        self.calls_seen += 1
        if self._source is Source.MODULE:
            self._take_over(Source.OPTIMIZER)
        maker = self._maker()
        if maker is None:
            self._maker = weakref.ref(optimizer)
        if maker is None or maker is optimizer:
            self._on_step()

    def _before_module(self, module: nn.Module) -> None:
        self.calls_seen += 1
        maker = self._maker()
        if (maker is not None and maker is not module) or _in_backward():
            return
        if (lock := _compile_lock()) and lock._is_owned():
            return
        if maker is None:
            if not _has_parameters(module) or made_by_compiler(module):
                return
            self._maker = weakref.ref(module)
        if self.step_is_open:
            self._on_step()
        self.step_is_open = True


def _has_parameters(module: nn.Module) -> bool:
    return "_modules" in vars(module) and next(nn.Module.parameters(module), None) is not None
