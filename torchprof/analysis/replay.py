"""The newest steps of a timeline, replayed with parts of their work made shorter.

csrc/core/replay.h has the model. This chooses its input, and turns its times into one step's.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from torchprof import _core
from torchprof.analysis.segments import Segment, stall_kinds
from torchprof.data.cached import cached_property
from torchprof.data.snapshot import Snapshot
from torchprof.data.table import PHASES, Integers, Kind, integer_fields
from torchprof.data.timeline import EVENT, Events, attribute, is_backward, is_call, is_gpu_work

Factors: TypeAlias = NDArray[np.float64]

UNEVEN_STEPS = 1.25  # times the median, above which a step or the steps' mean stands out
MOST_STEP_COST = 0.8  # of the time outside calls
STAGED_COPY_BYTES = 1 << 16  # CUDA uploads so many from pageable memory without waiting
# `owner` is an index into the segment's events, or their count for the time outside all calls.
PATH_PART = integer_fields(("owner", "start", "end", "replayed_ns"))
_COPY = _core.STALLS.index("copy")


class Change(NamedTuple):
    """Factors for the time of each of a replay's events: its own on the host, on the GPU, and the
    gap before it there. A call that waits for the GPU stops doing so where its `gpu` is 0."""

    host: Factors
    gpu: Factors
    gaps: Factors

    def plus(self, other: "Change") -> "Change":
        """Two fixes of one piece of work do no more than the better of them."""
        return Change(*map(np.minimum, self, other))


class Cost(NamedTuple):
    """What recording added, as in tp_replay_change."""

    host_share: float = 0
    start_ns: int = 0
    gpu_ns: float = 0
    graph_launch_ns: float = math.inf  # what is left of a CUDA graph's launch
    step_ns: float = 0  # at each step's end, outside all calls


def _blocking_copies(segment: Segment) -> Integers:
    """The launches that return only when their copy is done, or nearly."""
    events = segment.events
    copies = np.flatnonzero((events["kind"] == Kind.COPY) & (segment.callers >= 0))
    launches = segment.callers[copies]
    pageable = segment.matching("Pageable")[copies] & (
        segment.matching("DtoH")[copies] | (attribute(events[copies], "bytes") > STAGED_COPY_BYTES)
    )
    ended = events["end"][copies] <= events["end"][launches]
    return launches[pageable | (ended & ~segment.matching("Async")[launches])]


def _roles(segment: Segment) -> NDArray[np.uint8]:
    """The host is the threads that run models or launch work, and gloo's, which they wait for."""
    events = segment.events
    roles = stall_kinds(events, segment.strings)
    roles[roles == _COPY] = 0
    roles[_blocking_copies(segment)] = _COPY
    launches = (events["kind"] == Kind.LAUNCH) & (attribute(events, "correlation") > 0)
    models = (events["kind"] == Kind.MODULE) & (events["phase"] != PHASES.index("data"))
    threads = np.unique(events["track"][launches | models | is_backward(events)])
    on_host = is_call(events) | (events["kind"] == Kind.LAUNCH)
    if len(threads):
        on_host &= np.isin(events["track"], threads) | segment.matching("^gloo:")
    roles[on_host] |= _core.ON_HOST
    return roles


def _bounds(snapshot: Snapshot, segment: Segment) -> Integers:
    """The start and end of each of its steps. A recording without steps is one."""
    steps = snapshot.steps
    own = steps[(steps["start"] >= segment.start) & (steps["end"] <= segment.end)]
    bounds = np.column_stack([own["start"], own["end"]])
    return bounds if len(own) else np.array([[segment.start, segment.end]])


@dataclass(frozen=True)
class Outcome:
    """One segment as it would have run."""

    segment: Segment  # with the replayed times
    typical_steps: Integers  # the start and end of each, likewise
    critical_path: NDArray[np.void]
    in_slow_step: NDArray[np.bool_]  # for each part of that path


class Replay:
    """Its `events` are those of all its segments, with a blank one after each segment's that stands
    for the time outside all calls. Times are of a typical step."""

    def __init__(self, snapshot: Snapshot, segments: list[Segment]) -> None:
        self.snapshot, self.segments = snapshot, segments
        self._bounds = [_bounds(snapshot, segment) for segment in segments]
        ends = list(accumulate(len(segment.events) + 1 for segment in segments))
        self._slices = list(map(slice, [0, *ends], ends))
        self.events: Events = self.each(lambda segment: segment.events, np.zeros(1, EVENT))
        self.unchanged = Change(*np.ones((3, len(self.events))))
        # Whoever knows the true step sets these, so that `step_us` gives it.
        self.cost, self.scale, self.backlog_us = Cost(), 1.0, 0.0

    @cached_property
    def _cores(self) -> list[_core.Replay]:
        return [
            _core.Replay(segment.events, _roles(segment), segment.callers, bounds.ravel())
            for segment, bounds in zip(self.segments, self._bounds, strict=True)
        ]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_cores"}

    def each(self, of: Callable[[Segment], NDArray[Any]], blank: Any = 0) -> NDArray[Any]:
        """Joins an array that each segment has for its events."""
        arrays = [of(segment) for segment in self.segments]
        return np.concatenate([np.append(one, np.asarray(blank, one.dtype)) for one in arrays])

    def indices(self, of: Callable[[Segment], Integers]) -> Integers:
        """Likewise for indices into a segment's events, where -1 is none."""
        own = self.each(of, -1)
        firsts = np.concatenate([np.full(s.stop - s.start, s.start) for s in self._slices])
        return np.where(own < 0, -1, own + firsts)

    def matching(self, pattern: str) -> NDArray[np.bool_]:
        return self.each(lambda segment: segment.matching(pattern))

    @cached_property
    def callers(self) -> Integers:
        return self.indices(lambda segment: segment.callers)

    def stalls(self, *kinds: str) -> NDArray[np.bool_]:
        return self.each(lambda segment: segment.stalls(*kinds))

    @cached_property
    def host_ns(self) -> Integers:
        """Each event's own time on the host, without waiting for the GPU."""
        return np.frombuffer(b"".join(core.host_times() for core in self._cores), np.int64)

    @cached_property
    def gpu_ns(self) -> Integers:
        """Of the work that the replayed steps launched."""
        inside = self.each(lambda segment: segment.inside)
        launched = is_gpu_work(self.events) & np.append(inside, False)[self.callers]
        return np.where(launched, self.events["end"] - self.events["start"], 0)

    @cached_property
    def graph_launches(self) -> NDArray[np.bool_]:
        launches: NDArray[np.bool_] = self.events["kind"] == Kind.LAUNCH
        return launches & self.matching("GraphLaunch")

    @cached_property
    def recorded_ns(self) -> Integers:
        """The length of each step."""
        return np.concatenate([bounds[:, 1] - bounds[:, 0] for bounds in self._bounds])

    def _run(self, change: Change, cost: Cost, detailed: bool) -> Iterator[tuple[bytes, ...]]:
        (host, gpu, gaps), launches = np.array(change, float), self.graph_launches
        host[launches] *= np.minimum(cost.graph_launch_ns / self.host_ns[launches].clip(1), 1)
        outside = self.events["kind"] == Kind.PROCESS
        at_ends = cost.step_ns * len(self.recorded_ns) / max(self.host_ns[outside].sum(), 1)
        host[outside] *= 1 - min(at_ends, MOST_STEP_COST)
        for core, own in zip(self._cores, self._slices, strict=True):
            yield core.run(
                host[own],
                gpu[own],
                gaps[own],
                cost.host_share,
                cost.start_ns,
                cost.gpu_ns,
                detailed,
            )

    def _lengths(self, change: Change, cost: Cost) -> Integers:
        ran = self._run(change, cost, detailed=False)
        finished = np.frombuffer(b"".join(times for times, _, _ in ran), np.int64)
        return finished[1::2] - finished[::2]

    @cached_property
    def typical(self) -> NDArray[np.bool_]:
        """All steps but the slowest tenth, if those stand out. A step may be slow on the host and
        not in the replay, when it waits for the GPU work of others."""
        slow = [is_outlier(self.recorded_ns), is_outlier(self._lengths(self.unchanged, Cost()))]
        return ~(slow[0] & slow[1])

    def mean_ns(self, change: Change, cost: Cost) -> float:
        """Of the replayed steps themselves."""
        return float(self._lengths(change, cost)[self.typical].mean())

    def step_us(self, change: Change | None = None) -> float:
        mean_ns = self.mean_ns(change or self.unchanged, self.cost)
        return self.backlog_us + self.scale * mean_ns / 1e3

    def per_step_us(self, nanoseconds: float) -> float:
        return nanoseconds / len(self.recorded_ns) / 1e3

    @cached_property
    def outcomes(self) -> list[Outcome]:
        found = []
        ran = self._run(self.unchanged, self.cost, detailed=True)
        typical = np.split(self.typical, np.cumsum([len(one) for one in self._bounds[:-1]]))
        for segment, bounds, chosen, (times, events, path) in zip(
            self.segments, self._bounds, typical, ran, strict=True
        ):
            finished = np.frombuffer(times, np.int64)
            replayed = replace(
                segment,
                events=np.frombuffer(events, EVENT),
                start=int(finished.min()),
                end=int(finished.max()),
            )
            parts = np.frombuffer(path, PATH_PART)[::-1]
            slow = np.zeros(len(parts), bool)
            for start, end in bounds[~chosen].tolist():
                slow |= (parts["start"] >= start) & (parts["start"] < end)
            found.append(Outcome(replayed, finished.reshape(-1, 2)[chosen], parts, slow))
        return found


def is_outlier(lengths: Integers) -> NDArray[np.bool_]:
    if len(lengths) < 3:
        return np.zeros(len(lengths), bool)
    slowest_kept = np.sort(lengths)[-1 - max(len(lengths) // 10, 1)]
    outliers: NDArray[np.bool_] = lengths > max(slowest_kept, UNEVEN_STEPS * np.median(lengths))
    return outliers


def _newest_steps(segment: Segment) -> Segment:
    """As many as a recent timeline would hold, and the events of the one before them."""
    kept = max(segment.steps * _core.RECENT_EVENTS // max(len(segment.events), 1), 1)
    if kept + 2 > segment.steps:
        return segment
    before, start = np.sort(segment.step_ends)[-kept - 2 :][:2].tolist()
    events = segment.events[segment.events["end"] >= before]
    return replace(segment, events=events, start=start, step_ends=segment.step_ends[-kept:])


def replay_of(snapshot: Snapshot, segments: list[Segment]) -> Replay | None:
    """None unless the timeline holds a whole step, with all its work. `segments` are the
    snapshot's, newest first."""
    total, chosen, room = snapshot.total, [], _core.RECENT_EVENTS
    for segment in segments:
        whole = segment.steps if total.steps else segment.end - segment.start > total.wall_ns / 2
        if whole and room > 0 and segment.start >= 0:
            chosen.append(_newest_steps(segment))
            room -= len(segment.events)
    lacks_gpu = total.table["gpu_ns"].any() and not any(is_gpu_work(s.events).any() for s in chosen)
    return Replay(snapshot, chosen) if chosen and not lacks_gpu else None
