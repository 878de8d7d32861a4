"""A snapshot: all that a recording measured, and nothing concluded from it."""

# ruff: noqa: RUF009  # _section() returns a dataclass field

import dataclasses
import operator
import typing
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

import msgspec
import numpy as np

from torchprof.data import (
    communication,
    compiles,
    counters,
    curves,
    sampling,
    slow_steps,
    steps,
    timeline,
)
from torchprof.data import table as tables
from torchprof.data.cached import cached_property
from torchprof.data.column_table import NarrowTable
from torchprof.data.columns import SIGNED, Is, Rows, require
from torchprof.data.communication import Communication
from torchprof.data.compiles import Compiles
from torchprof.data.control_steps import SECTION as CONTROL_STEPS_SECTION
from torchprof.data.control_steps import ControlSteps
from torchprof.data.curves import Curves
from torchprof.data.hangs import SECTION as HANGS_SECTION
from torchprof.data.hangs import Hang
from torchprof.data.light import SECTION as LIGHT_SECTION
from torchprof.data.light import Light
from torchprof.data.loaders import LoaderRange, loaders_named
from torchprof.data.members import SECTION as MEMBERS_SECTION
from torchprof.data.members import Member
from torchprof.data.requests import SECTION as REQUESTS_SECTION
from torchprof.data.requests import SlowRequest
from torchprof.data.run_steps import SECTION as RUN_STEPS_SECTION
from torchprof.data.run_steps import RunSteps
from torchprof.data.samples import SECTION as SAMPLES_SECTION
from torchprof.data.samples import Samples
from torchprof.data.sampling import STEP_TIMES, STEP_TIMES_SECTION, Sampling
from torchprof.data.sections import Section, StoredAs, Window, combined, map_tables
from torchprof.data.slow_steps import SlowStep
from torchprof.data.steps import STEPS
from torchprof.data.table import CPU, NODES, Device, Integers, Kind, Table
from torchprof.data.timeline import Piece, keep_recent

Nodes: TypeAlias = Annotated[Table, NODES, StoredAs("nodes")]

STEP = STEPS.dtype
LOSS_TALLIES = ("dropped_records", "bad_time_records")
TimelineMode: TypeAlias = Literal["off", "recent", "full"]


class Detail(msgspec.Struct, frozen=True):
    """What a recording asks for, or what it got."""

    ops: bool = False
    shapes: bool = False
    flops: bool = False
    stacks: bool = False
    memory: bool = False
    gpu: bool = False  # in a snapshot: no GPU work went unseen
    timeline: TimelineMode = "off"
    counters: bool = False  # the GPU's hardware counters


class Gpu(msgspec.Struct, frozen=True):
    index: int
    name: str
    total_bytes: int = 0
    major: int = 0
    minor: int = 0
    multiprocessors: int = 0
    memory_clock_khz: int = 0
    bus_width_bits: int = 0


class Recompiles(msgspec.Struct, frozen=True):
    """Of one function, as of its last compilation."""

    compiles: int
    failed_guard: str
    gave_up: bool = False  # it reached torch's limit, and new inputs run eagerly


class Run(msgspec.Struct, frozen=True):
    name: str = ""
    command: tuple[str, ...] = ()
    host: str = ""
    pid: int = 0
    rank: int | None = None
    world_size: int | None = None
    unix_offset_ns: int = 0  # added to any time of the snapshot
    versions: dict[str, str] = {}
    cpu_threads: int = 0
    cpu_cores: int = 0  # this rank's share of those that it may use; 0 if unknown
    cpu_memory_bytes: int = 0
    gpus: tuple[Gpu, ...] = ()
    tf32_matmul: bool = False
    tf32_cudnn: bool = False
    recompiles: dict[str, Recompiles] = {}  # by "function (file:line)"
    loaders: dict[str, LoaderRange] = {}  # by the name of their rows
    warmed_up: bool = False  # before the recording began
    detail: Detail = Detail()
    loader_workers: dict[str, int] = {}  # by dataset, the process that has their sampled stacks
    job: str = ""  # the same in all the processes of one `run` or `capture`
    process_name: str = ""
    children: tuple[int, ...] = ()  # the pids of those that have files beside this one
    children_named_after: str = ""  # the name of a file


class Place(msgspec.Struct, frozen=True):
    module: str | None = None
    op: str | None = None
    phase: str = "other"


class MemoryUse(msgspec.Struct, frozen=True):
    start_bytes: int
    peak_bytes: int
    reserved_bytes: int  # the most at any time
    peak_time: int
    peak_place: Place


@dataclass(frozen=True)
class Part:
    """The sums over some whole steps of one kind. A kind's parts are in order of time, and the
    last part of all also has what came after the steps."""

    steps: int
    wall_ns: int
    table: Nodes
    memory: dict[Device, MemoryUse] = field(default_factory=dict)
    spans: dict[Device, tuple[int, int]] = field(default_factory=dict)  # first to last GPU work
    other_spans_ns: int = 0  # those of recordings that were added later
    kind: str = ""  # of its steps, or one of NO_STEPS; empty if it has none, or several
    steps_ns: int | None = None  # the sum of its steps' lengths, where `wall_ns` has the gaps too

    @property
    def flops(self) -> int:
        return tables.whole(int(self.table["flops_low"].sum()), int(self.table["flops_high"].sum()))

    @property
    def gpu_span_ns(self) -> int:
        return self.other_spans_ns + sum(end - start for start, end in self.spans.values())


@dataclass(frozen=True)
class FailedAllocation:
    """A failed allocation. The table's bytes at the peak are those held at that moment."""

    time: int
    device: Device
    request_bytes: int
    allocated_bytes: int
    reserved_bytes: int
    place: Place
    table: Nodes


def _joined_spans(parts: Sequence[Part]) -> dict[int, tuple[int, int]]:
    spans: dict[int, tuple[int, int]] = {}
    for part in parts:
        for device, (start, end) in part.spans.items():
            known = spans.get(device, (start, end))
            spans[device] = min(known[0], start), max(known[1], end)
    return spans


def joined_span_ns(parts: Sequence[Part]) -> int:
    """The GPU span that joining them would give."""
    own_ns = sum(end - start for start, end in _joined_spans(parts).values())
    return own_ns + sum(part.other_spans_ns for part in parts)


# A report makes many snapshots of the same parts. They share one sum, while any of them lives.
_SUMS = weakref.WeakValueDictionary[object, Table]()


def _added(own: list[Table], below_peak: list[tuple[int, ...]]) -> Table:
    """Each table's bytes at the peak are left out on its devices in `below_peak`."""
    key = (*map(weakref.ref, own), *below_peak)
    if (total := _SUMS.get(key)) is None:
        kept = [
            table.filled(
                (table["kind"] == Kind.MEMORY) & np.isin(table["tag"], devices, kind="sort"),
                bytes_at_peak=0,
            )
            for table, devices in zip(own, below_peak, strict=True)
        ]
        total = _SUMS[key] = tables.merge(kept)
    return total


def join(parts: Sequence[Part]) -> Part:
    """Adds parts, given in order of time. A device's bytes at the peak come from the one part that
    has its highest peak."""
    if len(parts) == 1:
        return parts[0]
    memory: dict[int, MemoryUse] = {}
    peak_parts: dict[int, Part] = {}
    for device in {device for part in parts for device in part.memory}:
        uses = [part.memory[device] for part in parts if device in part.memory]
        highest = max(uses, key=lambda use: use.peak_bytes)
        memory[device] = msgspec.structs.replace(
            highest,
            start_bytes=uses[0].start_bytes,
            reserved_bytes=max(use.reserved_bytes for use in uses),
        )
        peak_parts[device] = next(part for part in parts if part.memory.get(device) is highest)
    lower = [tuple(d for d, highest in peak_parts.items() if highest is not part) for part in parts]
    lengths = [part.steps_ns for part in parts]
    return Part(
        steps=sum(part.steps for part in parts),
        wall_ns=sum(part.wall_ns for part in parts),
        table=_added([part.table for part in parts], lower),
        memory=memory,
        spans=_joined_spans(parts),
        other_spans_ns=sum(part.other_spans_ns for part in parts),
        kind=parts[0].kind if all(part.kind == parts[0].kind for part in parts) else "",
        steps_ns=None if None in lengths else sum(filter(None, lengths)),
    )


def one_of_each_kind(parts: Sequence[Part]) -> tuple[Part, ...]:
    kinds = dict.fromkeys(part.kind for part in parts)
    return tuple(join([part for part in parts if part.kind == kind]) for kind in kinds)


def _add_parts(earlier: tuple[Part, ...], later: tuple[Part, ...]) -> tuple[Part, ...]:
    """Each to the last of its kind. The time between two recordings is no part of a GPU's span."""
    parts = list(earlier)
    for part in one_of_each_kind(later):
        part = replace(part, spans={}, other_spans_ns=part.gpu_span_ns)
        same = [index for index, other in enumerate(parts) if other.kind == part.kind]
        if same:
            parts[same[-1]] = join([parts[same[-1]], part])
        else:
            parts.append(part)
    return tuple(parts)


def _check_parts(parts: tuple[Part, ...]) -> None:
    require(parts, "it has no parts")
    spans = (span for part in parts for span in part.spans.values())
    require(all(start <= end for start, end in spans), "a span ends before it starts")


def common_detail(one: Detail, other: Detail) -> Detail:
    """What both recorded, since a sum is unknown if any part of it is."""
    lacking = [name for name in Detail.__struct_fields__ if getattr(one, name) is False]
    return msgspec.structs.replace(other, **dict.fromkeys(lacking, False))


def _add_runs(earlier: Run, later: Run) -> Run:
    return msgspec.structs.replace(
        later,
        unix_offset_ns=earlier.unix_offset_ns,
        recompiles=earlier.recompiles | later.recompiles,
        loaders=earlier.loaders | later.loaders,
        warmed_up=earlier.warmed_up,
        detail=common_detail(earlier.detail, later.detail),
    )


def _add_tallies(one: dict[str, int], other: dict[str, int]) -> dict[str, int]:
    return dict(Counter(one) + Counter(other))


# data/ranks.py merges the ranks' runs, parts, notes and collectives itself.
_RUN = Section(add=_add_runs, ranges={"unix_offset_ns": SIGNED, "pid": SIGNED})
_PARTS = Section(add=_add_parts, check=_check_parts, ranges={"reserved_bytes": SIGNED})
_STEP_COUNT: Section[int] = Section(add=operator.add, ranks="longest")
_TALLIES = Section(add=_add_tallies, ranks=_add_tallies)
_NOTES: Section[tuple[str, ...]] = Section(add=lambda old, new: tuple(dict.fromkeys(old + new)))
_OOM: Section[FailedAllocation] = Section(
    add=lambda _, later: later,
    ranks=lambda first, _: first,
    ranges={"request_bytes": range(1 << 63), "reserved_bytes": SIGNED},
)


def _section(rules: Section[Any], empty: Callable[[], Any] = lambda: None) -> Any:
    """`empty` gives its value where a recording or a file has none."""
    return field(default_factory=empty, metadata={"rules": rules})


@dataclass(frozen=True)
class Snapshot:
    """Each field but `strings` is a section."""

    run: Run = field(metadata={"rules": _RUN})
    strings: Sequence[str]
    parts: tuple[Part, ...] = field(metadata={"rules": _PARTS})
    steps: Annotated[Rows, STEPS] = _section(steps.SECTION, STEPS.blank)
    unrecorded_steps: int = _section(_STEP_COUNT, int)
    warmup_steps: int = _section(_STEP_COUNT, int)  # left out of this snapshot
    curves: Curves = _section(curves.SECTION, dict)
    tallies: dict[str, int] = _section(_TALLIES, dict)
    notes: tuple[str, ...] = _section(_NOTES, tuple)
    oom: Annotated[FailedAllocation | None, StoredAs("shortage")] = _section(_OOM)
    timeline: tuple[Piece, ...] = _section(timeline.SECTION, tuple)
    communication: Communication = _section(communication.SECTION, Communication)
    slow_steps: tuple[SlowStep, ...] = _section(slow_steps.SECTION, tuple)
    slow_requests: tuple[SlowRequest, ...] = _section(REQUESTS_SECTION, tuple)
    compiles: Compiles | None = _section(compiles.SECTION)
    counter_samples: Annotated[Rows, counters.SAMPLES] | None = _section(counters.SECTION)
    sampling: Sampling | None = _section(sampling.SECTION)
    members: tuple[Member, ...] = _section(MEMBERS_SECTION, tuple)
    control_steps: ControlSteps = _section(CONTROL_STEPS_SECTION, dict)
    run_steps: RunSteps | None = _section(RUN_STEPS_SECTION)
    light: Light | None = _section(LIGHT_SECTION)
    python: tuple[Samples, ...] = _section(SAMPLES_SECTION, tuple)
    hangs: tuple[Hang, ...] = _section(HANGS_SECTION, tuple)
    step_times: Annotated[Rows, STEP_TIMES] = _section(STEP_TIMES_SECTION, STEP_TIMES.blank)

    @cached_property
    def total(self) -> Part:
        """Its table is quick to index."""
        part = join(self.parts)
        return replace(part, table=part.table.wide) if isinstance(part.table, NarrowTable) else part

    @property
    def only_timed(self) -> bool:
        """It has steps, but none of them was recorded."""
        return self.unrecorded_steps > 0 and not any(part.steps for part in self.parts)

    @cached_property
    def processes(self) -> int:
        """More than one if ranks were merged."""
        return int(np.count_nonzero(self.parts[-1].table["parent"] < 0))

    @cached_property
    def main_device(self) -> int:
        """The device whose bytes are reported: the GPU with the highest peak, else the CPU."""
        peaks = {device: use.peak_bytes for device, use in self.total.memory.items() if device}
        return max(peaks, key=peaks.__getitem__) if any(peaks.values()) else CPU


class Listed(NamedTuple):
    """A section as Snapshot lists it."""

    hint: Any
    rules: Section[Any]


_HINTS = typing.get_type_hints(Snapshot, include_extras=True)
SECTIONS = {
    one.name: Listed(_HINTS[one.name], one.metadata["rules"])
    for one in dataclasses.fields(Snapshot)
    if one.metadata
}
# The timeline's events may be in a file, and so are no table: its pieces read and rename them.
SECTIONS["timeline"] = Listed(Any, timeline.SECTION)


def join_strings(known: Sequence[str], more: Sequence[str]) -> tuple[list[str], Integers]:
    """All the strings, in which the known ones keep their ids, and the new ids of the others."""
    wanted = dict.fromkeys(more)  # often a few, among a large model's many
    ids = {text: index for index, text in enumerate(known) if text in wanted}
    new = [text for text in wanted if text not in ids]
    ids |= {text: index for index, text in enumerate(new, len(known))}
    return [*known, *new], np.array([ids[text] for text in more], np.int64)


def renamed(snapshot: Snapshot, section: str, new_ids: Integers) -> Any:
    """One of its sections, for a list of strings in which `new_ids` has the place of each."""
    if section == "timeline":
        return tuple(piece.renamed(new_ids) for piece in snapshot.timeline)
    hint, value = SECTIONS[section].hint, getattr(snapshot, section)
    return map_tables(hint, value, lambda layout, rows: layout.renamed(rows, new_ids))


def add(earlier: Snapshot, later: Snapshot) -> Snapshot:
    """Adds a later recording of the same process, such as a schedule's next cycle."""
    strings, new_ids = join_strings(earlier.strings, later.strings)
    later = replace(later, parts=one_of_each_kind(later.parts))  # so that few tables are renamed
    sums = {
        name: combined(rules.add, getattr(earlier, name), renamed(later, name, new_ids))
        for name, (_, rules) in SECTIONS.items()
    }
    if later.run.detail.timeline != "full":
        sums["timeline"] = keep_recent(sums["timeline"])
    return Snapshot(strings=strings, **sums)


def trimmed(snapshot: Snapshot, window: Window) -> Snapshot:
    """Cuts each section down to the window. The parts are sums, so the caller chooses those."""
    present = {name: value for name in SECTIONS if (value := getattr(snapshot, name)) is not None}
    kept = {name: SECTIONS[name].rules.trim(value, window) for name, value in present.items()}
    return replace(snapshot, **kept)


def with_loaders(run: Run, strings: Sequence[str]) -> Run:
    """For a file of the first release, which has a loader's options only in its rows' names."""
    return run if run.loaders else msgspec.structs.replace(run, loaders=loaders_named(strings))


def empty(run: Run) -> Snapshot:
    process = tables.roots([-1 if run.rank is None else run.rank])
    return Snapshot(run, ("",), (Part(0, 0, process),))


def fold(table: Table, detail: Detail) -> Table:
    """Takes out what the engine recorded only because another recording asked for it."""
    kinds = table["kind"]
    lacking = [c for c in NODES.columns if c.needs and not getattr(detail, c.needs)]
    # A copy's bytes are measured, and so are known without formulas.
    measured = [c.name for c in lacking if Is.WORK in c.flags and Is.OPTIONAL not in c.flags]
    table = table.filled(kinds == Kind.OP, **dict.fromkeys(measured, 0))
    table = table.replaced(**{c.name: c.blank for c in lacking if c.name not in measured})
    if not (detail.shapes or detail.flops):
        table = table.replaced(dtype=0)
    dropped = np.zeros(len(table), bool) if detail.memory else kinds == Kind.MEMORY
    if not detail.gpu:
        on_gpu = np.isin(kinds, tables.GPU_KINDS)
        dropped |= on_gpu
        table = table.filled(on_gpu, **dict.fromkeys(tables.SUM_COLUMNS, 0))
    if not detail.ops:
        dropped |= kinds == Kind.OP
    # Merging folds a phase row into a parent of the same phase, which then has its time.
    blanks = dict.fromkeys(("name", "tag", "shapes", "dtype", "calls"), 0)
    return tables.merge([table.filled(dropped, kind=Kind.PHASE, **blanks)])
