"""Reads whatever a path holds: a .tprof file, a trace, or a folder of either."""

import functools
import gzip
import os
import zlib
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import msgspec

from torchprof import _core
from torchprof.data import ranks, timeline, tprof, trace
from torchprof.data import snapshot as snapshots
from torchprof.data.files import PathLike, ProfileFileError, printable_name
from torchprof.data.snapshot import Snapshot


def _read_file(path: Path) -> Snapshot:
    try:
        with path.open("rb") as file:
            if not file.peek(2).startswith(b"PK"):
                return trace.read(file, path)
    except _core.NotATraceError as error:
        raise ProfileFileError(f"cannot read {path}: {error}") from error
    except EOFError:
        cause = "it is cut short: its gzip stream has no end"
    except (gzip.BadGzipFile, zlib.error) as error:
        cause = f"its gzip stream is damaged: {error}"
    except OSError as error:
        cause = error.strerror or str(error)
    except (ValueError, OverflowError) as error:
        cause = str(error)
    else:
        return tprof.read(path)
    raise ProfileFileError(f"cannot read {path}: {cause}")


def _list_files(folder: Path) -> list[Path]:
    """Its .tprof files, or else its traces, which beside those would be their exports."""
    try:
        paths = sorted([*folder.iterdir(), *folder.glob("rank*/*")])
    except OSError as error:
        raise ProfileFileError(f"cannot read {folder}: {error.strerror}") from None
    files = [path for path in paths if not path.name.startswith(".") and not path.is_dir()]
    saved = [path for path in files if path.suffix.lower() == ".tprof"]
    return saved or [path for path in files if path.suffix.lower() in (".json", ".gz")]


def _start(snapshot: Snapshot) -> int:
    times = [piece.start for piece in snapshot.timeline[:1]] + snapshot.steps["start"][:1].tolist()
    return snapshot.run.unix_offset_ns + int(min(times, default=0))


def _read_folder(folder: Path) -> Snapshot:
    """Only one file's events are in memory at a time; of the others there are just the sums."""
    cycles: defaultdict[int, dict[tuple[int, int, int], Snapshot]] = defaultdict(dict)
    notes, spill = [], timeline.Spill()
    for path in _list_files(folder):
        name = printable_name(path.relative_to(folder))
        try:
            snapshot = _read_file(path)
        except ProfileFileError as error:
            foreign = isinstance(error.__cause__, _core.NotATraceError)
            if not foreign or path.suffix.lower() == ".tprof":
                raise
            notes.append(f"{name} is no trace, and was passed over")
            continue
        if snapshot.processes > 1:
            raise ProfileFileError(f"cannot read {folder}: {name} has merged ranks; load it alone")
        run = snapshot.run
        known = cycles[-1 if run.rank is None else run.rank]
        identity = _start(snapshot), run.pid, snapshot.total.wall_ns
        if identity in known:
            notes.append(f"{name} is a copy of another file, and was passed over")
            continue
        pieces = snapshot.timeline if len(cycles) == 1 else ()
        known[identity] = replace(
            snapshot, timeline=tuple(timeline.spilled(piece, spill) for piece in pieces)
        )
    if not cycles:
        raise ProfileFileError(f"cannot read {folder}: it has no .tprof file and no trace")
    if any(len({pid for _, pid, _ in known}) > 1 for known in cycles.values()):
        notes.append("files of different processes have the same rank, or none, and are added up")
    each = [
        functools.reduce(snapshots.add, (known[key] for key in sorted(known)))
        for _, known in sorted(cycles.items())
    ]
    snapshot = each[0] if len(each) == 1 else ranks.merge(each)
    name = printable_name(folder.resolve().name)
    run = msgspec.structs.replace(snapshot.run, name=name)
    return replace(snapshot, run=run, notes=(*snapshot.notes, *notes))


def read(path: PathLike) -> Snapshot:
    return _read_folder(Path(path)) if os.path.isdir(path) else _read_file(Path(path))  # noqa: PTH112
