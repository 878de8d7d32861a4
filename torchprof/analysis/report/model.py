"""The report of one kind of step, with the figures that several sections share."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torchprof.analysis.findings import Review, review
from torchprof.analysis.findings.finding import Finding
from torchprof.analysis.memory import peak_bytes
from torchprof.analysis.python_time import PythonTime, python_time
from torchprof.analysis.quality import Quality, assess
from torchprof.analysis.rows import Row, as_rows, matching
from torchprof.analysis.slow_steps import SlowStep, slow_steps
from torchprof.analysis.step_kinds import (
    first_call_gpu_ns,
    is_mostly_outside_steps,
    kind_totals,
    of_kind,
    recorded_kinds,
)
from torchprof.analysis.summary import Summary, outside_calls_us, summarize
from torchprof.analysis.unprofiled import TrueTime
from torchprof.analysis.warmup import steady_kind, without_warmup
from torchprof.data.cached import cached_property
from torchprof.data.run_steps import STARTUP
from torchprof.data.snapshot import Snapshot
from torchprof.data.step_kinds import with_kinds

SMALLEST_SHARE = 0.01  # of the time or the peak, for a line of the report
LOWER_PEAK = 0.02  # by this share, for the steady peak to be given too
MAX_KINDS = 8  # that are judged, and that the page offers
_SUMS = (
    *("calls", "cpu_time_us", "gpu_time_us", "flops", "bytes_moved", "bytes_allocated"),
    *("total_cpu_time_us", "total_gpu_time_us", "total_flops", "dram_bytes", "total_dram_bytes"),
)


@dataclass(frozen=True, kw_only=True)
class StepRow(Row):
    """A row whose sums are per step."""

    time_us: float  # its own: on the GPU if the report has GPU work, else on the CPU
    share_pct: float | None  # of the step
    limit_pct: float | None  # of the card's peak FLOP/s or bandwidth, whichever is higher
    limit: str  # which of the two: "compute" or "memory"
    flops_per_byte: float | None
    flops_per_dram_byte: float | None  # by the hardware counters


def _flops_per_dram_byte(row: Row) -> float | None:
    if not (row.flops_per_s and row.total_dram_bytes and row.total_gpu_time_us):
        return None
    return row.flops_per_s * row.total_gpu_time_us / (1e6 * row.total_dram_bytes)


@dataclass(frozen=True, eq=False)
class Report:
    """Each figure is computed when it is first read. A run with several kinds of step has a report
    for each."""

    run: Snapshot  # all that was recorded
    kind: str = ""  # by default the main one; it stays empty if the report is of no steps
    keep_warmup: bool = False
    top: int | None = None  # the lines in each table, in place of its own limit
    alone: bool = False  # it says nothing of the run's other kinds

    def __post_init__(self) -> None:
        object.__setattr__(self, "run", with_kinds(self.run))
        if not self.kind and not is_mostly_outside_steps(self.run):
            object.__setattr__(self, "kind", next(iter(recorded_kinds(self.run)), ""))

    @cached_property
    def has_other_kinds(self) -> bool:
        return bool(self.kind) and list(kind_totals(self.run)) != [self.kind]

    @cached_property
    def others(self) -> list["Report"]:
        """Those of the other kinds that took the most time."""
        names = [name for name in recorded_kinds(self.run)[:MAX_KINDS] if name != self.kind]
        return [] if self.alone or not self.kind else [replace(self, kind=name) for name in names]

    @cached_property
    def recorded(self) -> Snapshot:
        """Its kind's steps, with their warm-up."""
        return of_kind(self.run, self.kind) if self.kind else self.run

    @cached_property
    def snapshot(self) -> Snapshot:
        """The steps that the figures cover."""
        run = self.run
        if not self.kind:
            total = replace(run.total, steps=0)
            return replace(run, parts=(total,), steps=run.steps[:0]) if run.total.steps else run
        if self.keep_warmup:
            return self.recorded if self.has_other_kinds or self.alone else run
        return steady_kind(run, self.kind) if self.kind in recorded_kinds(run) else self.recorded

    @cached_property
    def steady(self) -> Snapshot:
        """The steps that it and its other kinds' reports cover."""
        if self.alone:
            return self.snapshot
        if self.keep_warmup:
            return self.run
        only_kind = self.kind and all(p.kind in (self.kind, STARTUP) for p in self.run.parts)
        return self.snapshot if only_kind and not self.has_other_kinds else without_warmup(self.run)

    @cached_property
    def summary(self) -> Summary:
        return summarize(self.snapshot)

    @cached_property
    def quality(self) -> Quality:
        return self.with_true_cost(assess(self.snapshot))

    def with_true_cost(self, quality: Quality) -> Quality:
        """Its `overhead_pct` agrees with the headline. Sampling keeps its own account."""
        if quality.overhead_pct is None or self.run.sampling or not self.true.can_replay:
            return quality
        return replace(quality, overhead_pct=max(100 * (self.true.slowdown - 1), 0))

    @cached_property
    def true(self) -> TrueTime:
        return TrueTime(self.snapshot)

    @cached_property
    def review(self) -> Review:
        return review(self.snapshot, as_is=True, step_kind=self.kind, true=self.true)

    @cached_property
    def findings(self) -> list[tuple[Finding, float]]:
        """Of its own kind and the others, each with its share of a step or of the peak. What may
        save the most of the run comes first, and what several kinds have is listed once."""
        times = {name: kind.steps_ns for name, kind in kind_totals(self.run).items()}
        all_ns, ranked = max(sum(times.values()), 1), []
        for report in (self, *self.others):
            weight = times.get(report.kind, all_ns) / all_ns
            for one in report.review.findings:
                share = report.review.share(one)
                if one.saves_us and report is not self and report.is_first_call:
                    continue
                if report is self or (share if one.saves_us else 1) * weight >= SMALLEST_SHARE:
                    ranked.append((share * weight, one, share))
        found: dict[tuple[str, str | None], tuple[Finding, float]] = {}
        for _, finding, share in sorted(ranked, key=lambda item: -item[0]):
            # Kinds share their modules, and all of the memory.
            where = (finding.where or "").rpartition(" in ")[2] if finding.saves_us else None
            found.setdefault((finding.id, where), (finding, share))
        return list(found.values())

    @property
    def is_first_call(self) -> bool:
        """Its one step was the run's first on a GPU, which mostly loads kernels and libraries."""
        return first_call_gpu_ns(self.run, self.kind) > 0

    @cached_property
    def slow_steps(self) -> list[SlowStep]:
        return slow_steps(self.snapshot, as_is=True)

    @cached_property
    def with_peak(self) -> Snapshot:
        """What the peak is of: all that was recorded, since any step may run out of memory."""
        return self.recorded if self.alone else self.run

    @cached_property
    def peak_bytes(self) -> int:
        return peak_bytes(self.with_peak, self.with_peak.main_device)

    @cached_property
    def steady_peak_bytes(self) -> int | None:
        """Of the steps that the figures cover, if that is much lower."""
        steady = peak_bytes(self.snapshot, self.with_peak.main_device)
        return steady if 0 < steady < (1 - LOWER_PEAK) * self.peak_bytes else None

    @cached_property
    def python_time(self) -> PythonTime | None:
        return python_time(self.snapshot)

    @cached_property
    def unused_us(self) -> dict[str, float]:
        """What the rows lack of the steps' time: on the CPU that outside all calls, and on the GPU
        that in which it idled. With it, shares are of the step."""
        snapshot = self.snapshot
        gpus = max(len(snapshot.run.gpus), snapshot.processes) * self.on_gpu
        whole_us = gpus * self.review.true_step_us * max(snapshot.total.steps, 1)
        idle_us = max(0.0, whole_us - (self.summary.gpu_time_us or 0))
        return {"cpu": outside_calls_us(snapshot), "gpu": idle_us}

    def whole_us(self, rows_us: float) -> float:
        """What shares are of, given the sum of all the rows."""
        return rows_us + self.unused_us["gpu" if self.on_gpu else "cpu"]

    @property
    def on_gpu(self) -> bool:
        return bool(self.summary.gpu_time_us)

    def per_step(self, total: float | None) -> float | None:
        """A recording without steps counts as one."""
        return total and total / max(self.snapshot.total.steps, 1)

    def why_left_out(self, index: int) -> str:
        """Empty for a step that the figures cover."""
        recorded, kept = self.recorded.steps["index"], self.snapshot.steps["index"]
        if len(kept) and recorded[0] < kept[0] and index < kept[0]:
            return "warm-up"
        return "left out" if len(kept) and kept[-1] < index <= recorded[-1] else ""

    def rows(self, *keys: str, most: int | None = None) -> tuple[list[StepRow], int]:
        """The costliest rows that have the first key, and how many more there are."""
        every = matching(self.snapshot, keys, {})
        total_us = self.whole_us(every["self"]["gpu_ns" if self.on_gpu else "cpu_ns"].sum() / 1e3)
        found = np.flatnonzero(every["keys"][keys[0]] >= 0)
        shown = as_rows(self.snapshot, every[found[:most]])
        return [self._step_row(row, float(total_us)) for row in shown], len(found) - len(shown)

    def _own_time_us(self, row: Row) -> float:
        return (row.gpu_time_us or 0.0) if self.on_gpu else row.cpu_time_us

    def _step_row(self, row: Row, total_us: float) -> StepRow:
        fields: dict[str, Any] = vars(row) | {n: self.per_step(getattr(row, n)) for n in _SUMS}
        compute, memory = row.peak_flops_pct or 0, row.peak_bandwidth_pct or 0
        return StepRow(
            **fields,
            time_us=self.per_step(self._own_time_us(row)) or 0.0,
            share_pct=100 * self._own_time_us(row) / total_us if total_us else None,
            limit_pct=max(compute, memory) or None,
            limit="compute" if compute >= memory else "memory",
            flops_per_byte=row.bytes_per_s and (row.flops_per_s or 0) / row.bytes_per_s,
            flops_per_dram_byte=_flops_per_dram_byte(row),
        )
