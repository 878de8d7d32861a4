"""Tools for getting into torch without the program, or torch.compile, noticing."""

import functools
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, ParamSpec, TypeVar

import torch

from torchprof import _core

_P = ParamSpec("_P")
_R = TypeVar("_R")

_warned: set[str] = set()


def warn_once(message: str) -> None:
    """Never raises, even where warnings are errors: this may be deep inside the program."""
    if message not in _warned:
        _warned.add(message)
        try:
            warnings.warn(f"torchprof: {message}", RuntimeWarning, stacklevel=2)
        except RuntimeWarning:
            print(f"torchprof: {message}", file=sys.stderr)


def untraced(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Inside a compiled function, dynamo would trace any Python of ours that torch calls."""
    return _core.untraced(function, torch._C._dynamo.eval_frame.set_eval_frame)


def harmless(function: Callable[_P, None]) -> Callable[_P, None]:
    """For a callback of ours: a fault in it becomes a warning, not the program's error."""

    @functools.wraps(function)
    def guarded(*args: _P.args, **kwargs: _P.kwargs) -> None:
        try:
            function(*args, **kwargs)
        except Exception as error:
            warn_once(f"{function.__qualname__} failed, so some detail is missing: {error!r}")

    return untraced(guarded)


def patch(undo: ExitStack, owner: object, name: str, wrap: Callable[[Any], Any]) -> None:
    """Wraps an attribute until `undo` closes. A later patch by someone else is left in place."""
    original = vars(owner)[name]
    wrapper = wrap(original)
    setattr(owner, name, wrapper)

    def restore() -> None:
        if vars(owner)[name] is wrapper:
            setattr(owner, name, original)

    undo.callback(restore)
