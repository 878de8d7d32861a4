"""What the command line says beside its results."""

import contextlib
import sys
import warnings
from collections.abc import Iterator


def say(message: str) -> None:
    """One line on stderr, whatever the names in it hold."""
    line = message if message.isprintable() else repr(message)[1:-1]
    print(f"torchprof: {line}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def warnings_as_lines() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("always", "torchprof: ")
        warnings.showwarning = lambda text, *_, **__: say(str(text).removeprefix("torchprof: "))
        yield
