"""The step as it is without the profiler: measured where some steps were not recorded, and else
estimated from a replay."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from torchprof import _core
from torchprof.analysis import idle, overhead, watched
from torchprof.analysis.idle import Idle
from torchprof.analysis.replay import UNEVEN_STEPS, Cost, Replay, is_outlier, replay_of
from torchprof.analysis.segments import Segment, segments
from torchprof.analysis.step_kinds import kind_totals
from torchprof.data.cached import cached_property
from torchprof.data.snapshot import Snapshot
from torchprof.data.steps import lengths_ns
from torchprof.data.table import PHASES, Integers, Kind
from torchprof.data.timeline import is_gpu_work

Limit: TypeAlias = Literal["host", "gpu", "data", "communication"]
LIMITS: tuple[Limit, ...] = ("host", "gpu", "data", "communication")

FEWEST_MEASURED = 2
PATH_POINTS = 2000
# How far off a step's time and the estimate of the profiler's cost tend to be. Where the GPU is the
# limit, the first says little about the second, and the estimate must count for more.
STEP_ERROR, SHARE_ERROR = 0.01, 0.1
_SHARES = np.linspace(0, 0.8, 17)


@dataclass(frozen=True)
class Unprofiled:
    """A typical step of the program without the profiler."""

    step_time_us: float
    gpu_busy_pct: float | None
    measured: bool  # or else estimated


def typical_ns(lengths: Integers) -> float:
    """The median; or the mean, where many steps are far slower, as between a loader's bursts."""
    median = float(np.sort(lengths)[(len(lengths) - 1) // 2])
    mean = float(lengths[~is_outlier(lengths)].mean())
    return mean if mean > UNEVEN_STEPS * median else median


def _unrecorded_ns(snapshot: Snapshot) -> Integers:
    times, control = snapshot.step_times, snapshot.control_steps
    if len(times):
        if snapshot.sampling:  # its warm-up came before the first window
            times = times[times["index"] >= watched.first_steady_index(snapshot)]
        return lengths_ns(times[~np.isin(times["index"], snapshot.steps["index"])])
    return np.array(control.get(snapshot.total.kind, control.get("", ())), np.int64)


def limits_of(segment: Segment, owners: Integers) -> NDArray[np.intp]:
    """What each part of a critical path waits for, as an index into LIMITS."""
    events = segment.events
    kernels = np.unique(events["name"][events["kind"] == Kind.KERNEL]).tolist()
    collectives = [name for name in kernels if _core.is_collective_kernel(segment.strings[name])]
    waits = [
        np.isin(events["name"], collectives) | segment.matching("^gloo:"),
        events["phase"] == PHASES.index("data"),
        is_gpu_work(events) | segment.stalls("wait"),
    ]
    return np.append(np.select(waits, [3, 2, 1]), 0)[owners]


def _cost_that_gives(replay: Replay, step_ns: float, estimate: Cost) -> Cost:
    """The share of the host's time that best fits both that step and the estimate."""
    times = [replay.mean_ns(replay.unchanged, estimate._replace(host_share=s)) for s in _SHARES]
    shares = np.linspace(_SHARES[0], _SHARES[-1], 801)
    misses = (np.interp(shares, _SHARES, times) / max(step_ns, 1) - 1) / STEP_ERROR
    doubts = (shares - estimate.host_share) / SHARE_ERROR
    return estimate._replace(host_share=float(shares[(misses**2 + doubts**2).argmin()]))


class TrueTime:
    """Of one kind of step, without its warm-up. Each figure is computed when it is first read."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.is_trace = "torchprof" not in snapshot.run.versions
        self.segments = segments(snapshot)
        total = snapshot.total
        # If its steps were only timed, the timeline is of other kinds.
        self._replay = None if snapshot.only_timed else replay_of(snapshot, self.segments)
        self._gpus = max(len(snapshot.run.gpus), snapshot.processes)
        self._busy_ns = int(total.table["busy_ns"].sum()) / max(total.steps, 1) / self._gpus

    @property
    def can_replay(self) -> bool:
        return self._replay is not None and self.step_us > 0

    @cached_property
    def recorded_us(self) -> float:
        """A host that runs ahead of its GPU ends its first steps too soon, which this undoes."""
        steps, replay = self.snapshot.steps, self._replay
        recorded = typical_ns(lengths_ns(steps)) if len(steps) else self.snapshot.total.wall_ns
        if replay and self._busy_ns:
            replayed = replay.mean_ns(replay.unchanged, Cost())
            on_host = typical_ns(replay.recorded_ns)
            if len(steps) <= len(replay.recorded_ns) + 1 and replayed > 1.1 * on_host:
                return replayed / 1e3
        return recorded / 1e3

    @cached_property
    def gpu_bound_us(self) -> float:
        """The least that the mean step takes for its GPU work. In a short run, the host can finish
        its steps long before the GPU does."""
        work = self.snapshot.steps["gpu_ns"]
        return min(self._busy_ns, float(work.mean()) / self._gpus) / 1e3 if len(work) else 0

    @cached_property
    def slowdown(self) -> float:
        """Of a recorded step."""
        return self.recorded_us / self.step_us if self.step_us > 0 < self.recorded_us else 1

    @cached_property
    def speedup(self) -> float:
        """How many times faster all its steps, recorded or not, run without the profiler."""
        snapshot, recorded = self.snapshot, self.snapshot.total.steps
        if not (mean_ns := float(lengths_ns(snapshot.steps).sum()) / max(len(snapshot.steps), 1)):
            return 1
        ratio = min(self.slowdown, mean_ns / (1e3 * self.gpu_bound_us or 1))
        totals = kind_totals(snapshot).get(snapshot.total.kind)
        if snapshot.control_steps and snapshot.unrecorded_steps and totals:
            return ratio * totals.steps_ns / totals.steps / mean_ns or 1  # those have our restarts
        return 1 + (ratio - 1) * recorded / max(recorded + snapshot.unrecorded_steps, 1) or 1

    @cached_property
    def _measured_us(self) -> float | None:
        """Unrecorded steps are timed on the host, so those that left the GPU behind say nothing.
        Nor do a few that something else made slower than the recorded ones."""
        lengths = _unrecorded_ns(self.snapshot)
        if len(lengths) < FEWEST_MEASURED:
            return None
        time_us = typical_ns(lengths) / 1e3
        floor_us = min(self._busy_ns * self._work_ratio() / 1e3, self.recorded_us)
        is_disturbed = not len(self.snapshot.step_times) and time_us > 1.1 * self.recorded_us
        return None if is_disturbed or time_us < 0.9 * floor_us else time_us

    def _work_ratio(self, steps: Integers | None = None) -> float:
        """The GPU time of a typical step, over the mean of some steps' or of all."""
        work = self.snapshot.steps["gpu_ns"]
        mean = float((work if steps is None else steps).mean()) if work.any() else 0
        return typical_ns(work) / mean if mean else 1

    @cached_property
    def _estimate(self) -> Cost:
        replay = self._replay
        return overhead.replay_cost(replay) if replay and not self.is_trace else Cost()

    @cached_property
    def step_us(self) -> float:
        if self._measured_us is not None:
            return self._measured_us
        if replay := self._replay:
            cheaper, recorded = (
                replay.mean_ns(replay.unchanged, cost) for cost in (self._estimate, Cost())
            )
            return self.recorded_us * cheaper / max(recorded, 1)
        total, pct = self.snapshot.total, overhead.priced_overhead_pct(self.snapshot) or 0
        mean_us = total.wall_ns / max(total.steps, 1) / 1e3
        return self.recorded_us - min(mean_us, self.recorded_us) * pct / (100 + pct)

    @cached_property
    def replay(self) -> Replay | None:
        """Set to give the true step. The replayed steps may have had more or less work than a
        typical one, and the host may have been slower or faster during them."""
        replay, estimate = self._replay, self._estimate
        if replay is None or self.step_us <= 0:
            return None
        recorded_ns = replay.mean_ns(replay.unchanged, Cost())
        if self.is_trace:  # its steps may have waited for work from before it began
            backlog_ns = replay.recorded_ns[replay.typical].mean() - recorded_ns
            replay.backlog_us = float(np.clip(backlog_ns / 1e3, 0, self.step_us))
        else:
            wanted_ns = recorded_ns * self.step_us / self.recorded_us
            if self._busy_ns:
                work = np.array([replay.gpu_ns.sum() / len(replay.recorded_ns)])
                wanted_ns = 1e3 * self.step_us / (self._work_ratio(work) or 1)
            replay.cost = _cost_that_gives(replay, wanted_ns, estimate)
        mean_ns = max(replay.mean_ns(replay.unchanged, replay.cost), 1)
        replay.scale = 1e3 * (self.step_us - replay.backlog_us) / mean_ns
        return replay

    @cached_property
    def idle(self) -> Idle | None:
        """Another profiler's trace stays as it was recorded."""
        if self.is_trace or self.replay is None:
            return idle.idle(self.snapshot, self.segments)
        return idle.of_replay(self.replay)

    @cached_property
    def typical_idle(self) -> Idle | None:
        """Of the headline's step. `idle` is the mean, which has rare stalls too."""
        if self.is_trace or self.replay is None or self.idle is None:
            return self.idle
        return idle.of_typical_step(self.replay, self.idle)

    @cached_property
    def unprofiled(self) -> Unprofiled | None:
        if self.step_us <= 0:
            return None
        busy_pct = min(self._busy_ns / (10 * self.step_us), 100) or None
        busy_pct = self.typical_idle.busy_pct if self.typical_idle else busy_pct
        return Unprofiled(self.step_us, busy_pct, self._measured_us is not None)

    @cached_property
    def critical_path_pct(self) -> dict[Limit, float] | None:
        """What a typical step's time waits for, largest first."""
        if self.replay is None:
            return None
        times = np.zeros(len(LIMITS))
        for segment, outcome in zip(self.replay.segments, self.replay.outcomes, strict=True):
            path = outcome.critical_path[~outcome.in_slow_step]
            times += np.bincount(limits_of(segment, path["owner"]), path["replayed_ns"], len(times))
        order = np.argsort(-times, kind="stable")
        return {LIMITS[i]: float(100 * times[i] / times.sum()) for i in order if times[i]} or None

    def critical_path(self, start: int, end: int) -> list[tuple[int, int, Limit]]:
        """Its parts between two recorded times, joined where they are too close to tell apart."""
        replay = self.replay
        spans: list[tuple[int, int, Limit]] = []
        for segment, outcome in (
            zip(replay.segments, replay.outcomes, strict=True) if replay else ()
        ):
            path = outcome.critical_path
            path = path[(path["end"] > start) & (path["start"] < end)]
            if not len(path):
                continue
            limits = limits_of(segment, path["owner"])
            apart = np.abs(path["start"][1:] - path["end"][:-1]) > (end - start) // PATH_POINTS
            firsts = np.flatnonzero(np.append(True, apart | (np.diff(limits) != 0)))
            starts = np.maximum(np.minimum.reduceat(path["start"], firsts), start)
            ends = np.minimum(np.maximum.reduceat(path["end"], firsts), end)
            names = [LIMITS[limit] for limit in limits[firsts].tolist()]
            spans += zip(starts.tolist(), ends.tolist(), names, strict=True)
        return spans
