"""The ranks of one job as one snapshot, with a process row for each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np
from numpy.typing import NDArray

from torchprof import _core
from torchprof.data import table as tables
from torchprof.data.snapshot import Part, Snapshot, common_detail, join, join_strings
from torchprof.data.table import Integers, Kind, Table

_OTHER_SUMS = [
    column for column in _core.COLUMNS[_core.COLUMNS.index("calls") :] if column != "bytes_at_peak"
]


def _tables(rank: Snapshot, parts: Sequence[Part], new_ids: Integers) -> list[Table]:
    """Ranks peak in different parts, so the last, which is never warm-up, gets each one's peak.
    Only the bytes of the rank's main device stay."""
    *own, peak = (tables.renamed(part.table, new_ids) for part in (*parts, rank.total))
    for column in _OTHER_SUMS:
        peak[column] = 0
    for table in own:
        table["bytes_at_peak"] = 0
    own[-1] = tables.merge([own[-1], peak]).copy()
    for table in own:
        elsewhere = (table["kind"] == Kind.MEMORY) & (table["tag"] != rank.main_device)
        table["bytes_allocated"][elsewhere] = table["bytes_at_peak"][elsewhere] = 0
    return own


def _span_shares(parts: Sequence[Part]) -> list[int]:
    """What each part adds to the GPU span of those after it."""
    no_rows = parts[0].table[:1]
    bare = [replace(part, table=no_rows, memory={}) for part in parts]
    from_here = [join(bare[index:]).gpu_span_ns for index in range(len(parts))]
    return [span - rest for span, rest in zip(from_here, [*from_here[1:], 0], strict=True)]


def _steps(ranks: Sequence[Snapshot], fullest: Snapshot) -> NDArray[np.void]:
    """On the clock of the fullest rank, which has the memory curve."""
    steps = fullest.steps.copy()
    steps["gpu_ns"] = sum(rank.steps["gpu_ns"] for rank in ranks)
    walls = [rank.steps["end"] - rank.steps["start"] for rank in ranks]
    steps["end"] = steps["start"] + np.max(walls, axis=0)
    for column in ("cpu_bytes", "gpu_bytes"):
        steps[column] = np.max([rank.steps[column] for rank in ranks], axis=0)
    return steps


def _peak_bytes(rank: Snapshot) -> tuple[bool, int]:
    use = rank.total.memory.get(rank.main_device)
    return rank.main_device != tables.CPU, use.peak_bytes if use else 0


def _notes(ranks: Sequence[Snapshot], in_step: bool) -> list[str]:
    world_size = max(rank.run.world_size or 0 for rank in ranks)
    of_all = f" of {world_size:,}" if world_size > len(ranks) else ""
    notes = [
        f"figures are sums over {len(ranks):,}{of_all} ranks, but wall and step times are the "
        "slowest rank's and the peak is the fullest's"
    ]
    if not in_step:
        notes.append("the ranks recorded different steps; those of the one with most are listed")
    owners: dict[str, list[str]] = {}
    for rank in ranks:
        for note in rank.notes:
            owners.setdefault(note, []).append(str(rank.run.rank))
    for note, numbers in owners.items():
        notes.append(note if len(numbers) == len(ranks) else f"rank {', '.join(numbers)}: {note}")
    return notes


def merge(ranks: Sequence[Snapshot]) -> Snapshot:
    """Warm-up can still be left out if all ranks have the same steps. There is no timeline."""
    outlines = {
        (tuple(part.steps for part in rank.parts), rank.steps["index"].tobytes()) for rank in ranks
    }
    in_step = len(outlines) == 1
    own_parts = [rank.parts if in_step else (rank.total,) for rank in ranks]
    strings: list[str] = [""]
    own_tables, shortages = [], []
    for rank, parts in zip(ranks, own_parts, strict=True):
        strings, new_ids = join_strings(strings, rank.strings)
        own_tables.append(_tables(rank, parts, new_ids))
        if shortage := rank.shortage:
            shortages.append(replace(shortage, table=tables.renamed(shortage.table, new_ids)))
    slowest = max(own_parts, key=lambda parts: sum(part.wall_ns for part in parts))
    spans = [_span_shares(parts) for parts in own_parts]
    merged = [
        Part(
            steps=max(parts[index].steps for parts in own_parts),
            wall_ns=part.wall_ns,
            table=tables.merge([stack[index] for stack in own_tables]),
            other_spans_ns=sum(shares[index] for shares in spans),
        )
        for index, part in enumerate(slowest)
    ]
    fullest = max(ranks, key=_peak_bytes)
    longest = max(ranks, key=lambda rank: rank.total.steps)
    merged[-1] = replace(merged[-1], memory=fullest.total.memory)
    run = msgspec.structs.replace(
        fullest.run,
        rank=None,
        gpus=tuple(gpu for rank in ranks for gpu in rank.run.gpus),
        warmed_up=all(rank.run.warmed_up for rank in ranks),
        detail=msgspec.structs.replace(common_detail(ranks), timeline="off"),
    )
    return Snapshot(
        run=run,
        strings=strings,
        parts=tuple(merged),
        steps=_steps(ranks, fullest) if in_step else longest.steps,
        unrecorded_steps=longest.unrecorded_steps,
        curves=fullest.curves,
        tallies=dict(sum((Counter(rank.tallies) for rank in ranks), Counter())),
        notes=tuple(_notes(ranks, in_step)),
        shortage=shortages[0] if shortages else None,
    )
