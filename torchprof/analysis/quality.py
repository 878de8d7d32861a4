"""How far a profile can be trusted: what was lost, capped or not measured."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from torchprof import _core
from torchprof.analysis import watched
from torchprof.analysis.compiled import REGION, compiled_time
from torchprof.analysis.module_gaps import module_notes
from torchprof.analysis.overhead import overhead_pct
from torchprof.analysis.replay import UNEVEN_STEPS, is_outlier
from torchprof.analysis.uncounted import uncounted_notes
from torchprof.data.snapshot import LOSS_TALLIES, Snapshot
from torchprof.data.steps import lengths_ns
from torchprof.data.table import ANY_DEVICE, CPU, GPU_KINDS, OTHER, Kind, group
from torchprof.data.units import duration

NOTHING_RECORDED = "nothing was recorded"
WELL_ATTRIBUTED_PCT = 99
_WORK_KINDS = (Kind.REGION, Kind.MODULE, Kind.OP, Kind.MARKER, *GPU_KINDS)
_TALLY_NOTES = {
    "dropped_records": "{:,} GPU records were dropped for lack of room",
    "bad_time_records": "{:,} GPU records had no valid time and are left out",
    "unmatched_records": "{:,} GPU records matched no launch and are unattributed",
    "uncaptured_records": "{:,} replayed GPU records are unattributed: their graph was "
    "captured before the profiler started, or after torch.profiler had run",
    "late_records": "{:,} GPU records came too late to be checked for overlap in the busy time",
    "threads_without_room": "calls of several threads share the thread 0, since the tree passed "
    f"{_core.NODES_WITH_THREADS:,} nodes; their totals are exact, and fewer threads avoid it",
    "lines_without_room": "some calls have no stack, and share a line, since the tree passed "
    f"{_core.NODES_WITH_LINES:,} nodes; their totals are exact, and fewer steps may avoid it",
    "capped_nodes": f"{{:,}} calls or kernels found the tree full ({_core.MAX_NODES:,} nodes) "
    "and are counted under (other); fewer region names, or record_shapes=False, leave more room",
    "capped_names": f"{{:,}} names were cut at 16 KiB or found the table of {_core.MAX_NAMES:,} "
    "names too full, and may show as (other); modules, regions, shapes and stacks all take names",
    "capped_depth": "{:,} calls were nested too deep and count as their caller's time",
    "capped_threads": "{:,} events of threads past the limit were not recorded",
    "untracked_blocks": "{:,} blocks of memory were not tracked",
    "unowned_backward": "{:,} backward nodes have no module: their forward was not recorded",
    "dropped_events": "{:,} timeline events were dropped; totals are not affected",
    "mixed_steps": "the work of {:,} of the steps is summed with the kind before, since their own "
    "showed only at their ends",
    "failed_allocations": "the profiler ran out of memory {:,} times; figures may be too low",
}
# Why shapes are lost, and what helps.
_SHAPE_CAPS = {
    "capped_shapes": (
        f"past {_core.MAX_SHAPES_PER_OP} shapes at one place",
        "pad inputs to fewer sizes, or part that place with regions",
    ),
    "shapes_without_room": (
        f"past {_core.NODES_WITH_MORE_SHAPES:,} nodes in the tree",
        "record fewer sizes or threads at a time",
    ),
    "shapes_without_name": (
        "past the room for shapes in the table of names",
        "record a smaller part of the program",
    ),
}


@dataclass(frozen=True)
class Quality:
    lost_records: int
    attributed_pct: float | None  # of GPU time, or else of CPU time: in an operator or a module
    overhead_pct: float | None
    notes: list[str]


def _sample_notes(snapshot: Snapshot) -> Iterator[str]:
    taken = sum(samples.taken for samples in snapshot.python)
    causes = {"unread": "kept changing or were too deep", "capped": "found no room"}
    for name, cause in causes.items():
        if (lost := sum(getattr(one, name) for one in snapshot.python)) > max(5, 0.02 * taken):
            yield f"the stacks of {lost:,} of {taken:,} Python samples {cause}, and are incomplete"


def _skew_notes(snapshot: Snapshot) -> Iterator[str]:
    lengths, all_us = lengths_ns(snapshot.steps), watched.mean_us(snapshot)
    if all_us and snapshot.sampling and is_outlier(lengths).any():
        recorded_us = float(lengths.mean()) / 1e3
        if recorded_us > UNEVEN_STEPS * max(all_us, float(np.median(lengths)) / 1e3):
            yield (
                f"the recorded steps average {duration(recorded_us)} and all steps "
                f"{duration(all_us)}: the windows met more than their share of slow steps, which "
                "weigh too much in the tables"
            )


def _attributed_pct(snapshot: Snapshot) -> float | None:
    table = snapshot.total.table
    one_name = table.replaced(name=np.minimum(table["name"], 1))  # which leaves four groups at most
    found = group(one_name, ("module", "op"), ANY_DEVICE)
    time = found["self"]["gpu_ns"] if found["self"]["gpu_ns"].any() else found["self"]["cpu_ns"]
    placed = (found["keys"]["module"] >= 0) | (found["keys"]["op"] >= 0)
    return 100 * int(time[placed].sum()) / int(time.sum()) if time.any() else None


def _calls_under_other(snapshot: Snapshot, kind: Kind, column: str) -> int:
    table = snapshot.total.table
    others = [index for index, text in enumerate(snapshot.strings) if text == OTHER]
    return int(table["calls"][(table["kind"] == kind) & np.isin(table[column], others)].sum())


def _shapes_note(calls: int, snapshot: Snapshot) -> str:
    met = [cap for name, cap in _SHAPE_CAPS.items() if snapshot.tallies.get(name)]
    caps, remedies = zip(*(met or [_SHAPE_CAPS["capped_shapes"]]), strict=True)
    return (
        f"{calls:,} operator calls, {' or '.join(caps)}, have the shapes (other); their FLOPs are "
        f"exact. To see every shape, {remedies[-1]}"
    )


def _lost_records(snapshot: Snapshot) -> int:
    return sum(snapshot.tallies.get(name, 0) for name in LOSS_TALLIES)


def _launches_without_record(snapshot: Snapshot) -> int:
    table = snapshot.total.table
    records = int(table["calls"][np.isin(table["kind"], GPU_KINDS)].sum())
    if snapshot.warmup_steps:  # the tallies are of the whole run
        return 0
    return max(0, snapshot.tallies.get("launches", 0) - records - _lost_records(snapshot))


def _notes(snapshot: Snapshot) -> Iterator[str]:
    yield from snapshot.notes
    explained = any(note.startswith(NOTHING_RECORDED) for note in snapshot.notes)
    if not explained and not np.isin(snapshot.total.table["kind"], _WORK_KINDS).any():
        seen = "module, operator or region" if snapshot.run.detail.ops else "module or region"
        cause = f"no {seen} ran in this process while it was recording"
        cause = "these steps were only timed" if snapshot.only_timed else cause
        yield f"{NOTHING_RECORDED}: {cause}"
    for name, note in _TALLY_NOTES.items():
        if count := snapshot.tallies.get(name):
            yield note.format(count)
    if count := _launches_without_record(snapshot):
        yield (
            f"{count:,} launches have no GPU record: they had not finished, or CUPTI is older "
            "than this GPU"
        )
    if count := _calls_under_other(snapshot, Kind.OP, "shapes"):
        yield _shapes_note(count, snapshot)
    yield from uncounted_notes(snapshot)
    yield from module_notes(snapshot)
    yield from _sample_notes(snapshot)
    yield from _skew_notes(snapshot)
    if count := _calls_under_other(snapshot, Kind.REGION, "name"):
        yield (
            f"{count:,} region calls, past {_core.MAX_REGIONS_PER_PARENT} names at one place, "
            "are named (other)"
        )
    if snapshot.total.steps > len(snapshot.steps):
        yield f"only the newest {len(snapshot.steps):,} steps are listed; totals cover them all"
    if snapshot.sampling and snapshot.run.detail.memory and snapshot.main_device == CPU:
        yield "sampled on the CPU, memory lacks older tensors other than weights and their state"
    if compiled := compiled_time(snapshot):
        if compiled.attributed_pct < WELL_ATTRIBUTED_PCT:
            yield (
                f"{100 - compiled.attributed_pct:.0f}% of the time in compiled graphs has no "
                "module of its own, and counts as its caller's"
            )
    elif any(text.startswith(REGION) for text in snapshot.strings):
        yield "modules inside compiled code are not seen; their time counts as their caller's"
    if any("_MultiProcessingDataLoaderIter" in text for text in snapshot.strings):
        how = (
            "only have their Python sampled" if snapshot.run.loader_workers else "were not recorded"
        )
        yield f"DataLoader workers {how}; waiting for them counts in the data phase"


def assess(snapshot: Snapshot) -> Quality:
    return Quality(
        lost_records=_lost_records(snapshot) + _launches_without_record(snapshot),
        attributed_pct=_attributed_pct(snapshot),
        overhead_pct=overhead_pct(snapshot),
        notes=list(_notes(snapshot)),
    )
