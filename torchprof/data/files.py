"""Writing a file so that its name never stands for half of one."""

import contextlib
import os
import platform
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]


class ProfileFileError(ValueError):
    """A file cannot be read as a profile. The message names the file and the cause."""

    __module__ = "torchprof"


def expand_output(pattern: Path, rank: int | str, among_ranks: bool) -> Path:
    """This process's file. Ranks never share one: without {rank}, it goes before the suffix."""
    if among_ranks and "{rank}" not in str(pattern):
        pattern = pattern.with_name(f"{pattern.stem}.rank{{rank}}{pattern.suffix}")
    path = str(pattern)
    for name, value in (("rank", rank), ("pid", os.getpid()), ("host", platform.node())):
        path = path.replace(f"{{{name}}}", str(value))
    return Path(path)


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Makes the folders, and puts the file in place only once all of it is written."""
    target = Path(path)
    if target.exists() and not target.is_file():  # a pipe or a device must not be replaced
        with target.open("wb") as file:
            yield file
        return
    target = target.resolve()  # only now: behind /dev/stdout, a pipe has no name
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".torchprof-{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            yield file
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def printable_name(path: PathLike) -> str:
    """A file's name need not be UTF-8, and a profile's text must be."""
    return os.fsencode(path).decode(errors="replace")
