"""Why the GPU had nothing to do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from torchprof import _core
from torchprof.analysis.replay import Replay
from torchprof.analysis.segments import Segment, segments, stall_kinds
from torchprof.data.snapshot import Snapshot
from torchprof.data.steps import spans
from torchprof.data.table import Integers, integer_fields
from torchprof.data.timeline import Events, is_gpu_work

CAUSES = _core.IDLE_CAUSES
# `cause` is an index into CAUSES. `event` is the index of the event that caused the gap, or -1.
# `queued` says that the next work had been launched before the gap.
GAP = integer_fields(("start", "end", "cause", "device", "event", "queued"))


def gaps(events: Events, strings: Sequence[str], start: int, end: int) -> NDArray[np.void]:
    """When the busiest GPU had no work. Include events from before `start`, whose work may still
    be running."""
    work = events[is_gpu_work(events)]
    if not len(work):
        return np.empty(0, GAP)
    device = int(np.bincount(work["device"], work["end"] - work["start"]).argmax())
    stalls = stall_kinds(events, strings).tobytes()
    found = _core.find_gaps(np.ascontiguousarray(events), stalls, device, start, end)
    return np.frombuffer(found, GAP)


def by_cause_us(gaps: NDArray[np.void], steps: float = 1) -> dict[str, float]:
    """The idle time per step of each cause that has any, largest first."""
    sums = np.bincount(gaps["cause"], gaps["end"] - gaps["start"], len(CAUSES)) / (1e3 * steps)
    return {CAUSES[index]: float(sums[index]) for index in np.argsort(-sums) if sums[index]}


@dataclass(frozen=True)
class Idle:
    """Times are per step, or in all for a profile without steps."""

    by_cause_us: dict[str, float]
    step_us: float
    steps: float  # that were measured; a fraction if the timeline has only part of one
    segments: list[tuple[Segment, NDArray[np.void]]]  # each with its gaps

    @property
    def total_us(self) -> float:
        return sum(self.by_cause_us.values())

    @property
    def busy_pct(self) -> float:
        return 100 * (1 - self.total_us / self.step_us)


def _working_span(segment: Segment) -> tuple[int, int]:
    """When the GPU worked on the segment's steps. That is later than the host did if a trace began
    with a backlog of work that it does not hold."""
    events = segment.events
    backlog = stall_kinds(events, segment.strings) == _core.STALLS.index("backlog")
    start = int(events["end"][backlog].max(initial=segment.start))
    if start == segment.start:
        return start, segment.end
    return start, int(events["end"][is_gpu_work(events)].max(initial=max(segment.end, start + 1)))


def idle(snapshot: Snapshot, known: list[Segment] | None = None) -> Idle | None:
    """As recorded. None if the timeline has no GPU work, or if some GPU work was not recorded."""
    if not snapshot.run.detail.gpu or not snapshot.total.table["gpu_ns"].any():
        return None
    working = [
        (s, _working_span(s)) for s in known or segments(snapshot) if is_gpu_work(s.events).any()
    ]
    found = [(s, gaps(s.events, s.strings, *span)) for s, span in working]
    if not found:
        return None
    covered_ns = sum(end - start for _, (start, end) in working)
    whole_steps = sum(segment.steps for segment, _ in found)
    mean_step_ns = snapshot.total.wall_ns / max(snapshot.total.steps, 1)
    steps = whole_steps or sum(s.end - s.start for s, _ in found) / max(mean_step_ns, 1)
    every = np.concatenate([own for _, own in found])
    return Idle(by_cause_us(every, steps), covered_ns / (1e3 * steps), steps, found)


def _time_within(bounds: Integers, starts: Integers, ends: Integers) -> Integers:
    """How much of each span lies in some steps, which may overlap."""
    firsts, lasts = spans(bounds.ravel().view(integer_fields(("start", "end"))))
    sums = np.append(0, np.cumsum(lasts - firsts))

    def until(times: Integers) -> Integers:
        begun = np.searchsorted(firsts, times)
        found: Integers = sums[begun] - np.maximum(np.append(0, lasts)[begun] - times, 0)
        return np.where(begun, found, 0)

    return until(ends) - until(starts)


def of_replay(replay: Replay) -> Idle | None:
    """As it would be without the profiler. The gaps have replayed times."""
    if not replay.gpu_ns.any():
        return None
    replayed = [outcome.segment for outcome in replay.outcomes]
    found = [gaps(one.events, one.strings, one.start, one.end) for one in replayed]
    steps = len(replay.recorded_ns)
    step_us = replay.scale * replay.per_step_us(max(sum(s.end - s.start for s in replayed), 1))
    causes = by_cause_us(np.concatenate(found), steps / replay.scale)
    return Idle(causes, step_us, steps, list(zip(replay.segments, found, strict=True)))


def of_typical_step(replay: Replay, mean: Idle) -> Idle:
    """`mean` is the replay's. This lacks the steps that stand out, and the time between two."""
    counted, covered_ns = [], 0
    for outcome, (_, found) in zip(replay.outcomes, mean.segments, strict=True):
        one, bounds = outcome.segment, outcome.typical_steps
        counted.append(own := found.copy())
        own["end"] = own["start"] + _time_within(bounds, own["start"], own["end"])
        covered_ns += int(_time_within(bounds, *np.array([[one.start], [one.end]]))[0])
    steps = replay.typical.sum() / replay.scale
    causes = by_cause_us(np.concatenate(counted), steps)
    return replace(mean, by_cause_us=causes, step_us=float(max(covered_ns, 1) / steps / 1e3))
