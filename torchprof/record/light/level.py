"""Starts, stops and reads one session's light level."""

import os
import resource
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from torchprof import _core
from torchprof.data import samples, step_kinds
from torchprof.data.columns import UNKNOWN, Rows
from torchprof.data.light import PERIODS, TIMED_PHASES, WATCHED_STEPS, Light
from torchprof.data.slow_steps import SLOW_STEP
from torchprof.data.snapshot import Snapshot, join_strings
from torchprof.data.table import Integers
from torchprof.record import problems
from torchprof.record.light import hangs, sampler
from torchprof.record.patches import harmless
from torchprof.record.sources import sensors

READING_GAP_NS = 4_000_000  # the least mean time between CUDA events
# Under a limit below this, both readings and samples are rarer in proportion.
AMPLE_LIMIT_PCT = 1.0
# Likewise for the events of steps that get them in turns, where the hooks take most of a low limit.
AMPLE_FOR_TURNS_PCT = 4.0


def _watched_steps(tracked: Rows, kind_ids: Integers) -> Rows:
    """The tracker has 0 for what it does not know."""
    for phase in TIMED_PHASES:
        tracked[f"{phase}_ns"][tracked["has_phases"] == 0] = UNKNOWN
    tracked["gpu_behind_ns"][tracked["gpu_span_ns"] == 0] = UNKNOWN
    for name in ("gpu_span_ns", "resident_bytes", "allocated_bytes"):
        tracked[name][tracked[name] == 0] = UNKNOWN
    return step_kinds.from_tracker(tracked, kind_ids, WATCHED_STEPS)


def _only_slow(sampled: Rows, steps: Rows) -> Rows:
    """The sampler keeps each kind's longest steps, whether or not they stand out."""
    keep = np.zeros(len(sampled), bool)
    for kind in np.unique(sampled["kind"]):
        own = steps[steps["kind"] == kind]
        lengths = own["end"] - own["start"]
        slow = own["index"][lengths >= SLOW_STEP * np.sort(lengths)[(len(own) - 1) // 2 :][:1]]
        keep |= (sampled["kind"] == kind) & np.isin(sampled["step"], slow)
    return sampled[keep]


def _highest_resident_bytes() -> int:
    """Since the process began."""
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class LightLevel:
    """It lasts as long as its tracker, within one process."""

    def __init__(self, tracker: _core.StepTracker) -> None:
        self.native = sampler.new(tracker)
        self.process = os.getpid()
        self.hangs = hangs.HangWatch(self.native, tracker)
        self._tracker = tracker
        self._sensors = sensors.Sensors(tracker.now)
        self._thread = _core.Thread()
        self.thread_ns = 0  # the CPU time of its thread that runs Python
        self._peak_bytes = 0
        self._highest_at_start: int | None = None  # while it runs

    def prepare(
        self, stacks: bool, gpu: bool, limit_pct: float | None, save: Callable[[], Path | None]
    ) -> None:
        """Before each start. For a hang, another thread calls `save` under the engine's lock."""
        scale = min(1.0, (limit_pct or AMPLE_LIMIT_PCT) / AMPLE_LIMIT_PCT)
        self.native.samples_stacks, self.native.marks_gpu = stacks, gpu
        self.native.cpu_share = scale * sampler.CPU_SHARE
        self.native.first_interval_ns = 0 if limit_pct else sampler.FIRST_INTERVAL_NS
        self.native.reading_gap_ns = round(READING_GAP_NS / scale)
        rarer = max(1.0, AMPLE_FOR_TURNS_PCT / limit_pct) if limit_pct else 1.0
        self.native.turn_gap_ns = round(READING_GAP_NS * rarer)
        self.native.least_hang_ns = round(1e9 * hangs.SHORTEST_S)
        self._thread = _core.Thread()
        try:
            self._thread.start(harmless(lambda thread: self._watch(thread, scale, gpu, save)))
        except OSError as error:
            problems.report(f"hangs and the GPU's sensors are not watched: {error}")

    def start(self) -> None:
        self._highest_at_start = _highest_resident_bytes()
        if problem := sampler.start(self.native):
            problems.report(problem)
        self.native.stuck()  # from here on the sampler expects to be asked

    def _watch(
        self, thread: _core.Thread, scale: float, gpu: bool, save: Callable[[], Path | None]
    ) -> None:
        try:
            while thread.sleep(
                min(hangs.SHORTEST_S / 12, self._sensors.interval_s() / scale if gpu else np.inf)
            ):
                began_ns = time.thread_time_ns()
                self.hangs.check(save)
                if gpu:
                    self._sensors.read()
                self.thread_ns += time.thread_time_ns() - began_ns
        finally:
            self._sensors.close()

    def stop(self) -> None:
        self.native.stop()
        self._thread.stop()
        self._peak_bytes, self._highest_at_start = self._peak_resident_bytes(), None

    def close(self) -> None:
        """Stops, and returns when its threads are gone."""
        self.stop()
        self._thread.join()

    def both_threads_ns(self) -> int:
        """Their CPU time."""
        return self.native.sampler_ns + self.thread_ns

    def _peak_resident_bytes(self) -> int:
        """The kernel's peak is exact, but ours only if it has risen since the start."""
        highest, before = _highest_resident_bytes(), self._highest_at_start
        risen = highest if before is not None and highest > before else 0
        return max(self._peak_bytes, self.native.peak_resident(), risen)

    def add_to(self, snapshot: Snapshot, totals: step_kinds.Totals, every_step: bytes) -> Snapshot:
        strings, kind_ids = join_strings(snapshot.strings, step_kinds.final_names(totals))
        steps = _watched_steps(np.frombuffer(every_step, step_kinds.TRACKED_STEP).copy(), kind_ids)
        history = np.frombuffer(self.native.history(), PERIODS.dtype).copy()
        history["kind"] = kind_ids[history["kind"]]
        light = Light(
            self.process,
            steps,
            history[np.lexsort((history["start"], history["kind"]))],
            self._sensors.readings(),
            self._peak_resident_bytes(),
            self.both_threads_ns() + self.native.steps_cost_ns,
        )
        python: tuple[samples.Samples, ...] = ()
        if self.native.samples_stacks and (raw := self.native.samples()):
            own = samples.from_sampler(self.process, raw, kind_ids)
            python = (replace(own, of_slow_steps=_only_slow(own.of_slow_steps, steps)),)
        return replace(
            snapshot, strings=strings, light=light, python=python, hangs=self.hangs.found()
        )
