"""The top of the report: what ran, how long a step takes, and how busy the GPU was."""

from dataclasses import dataclass
from itertools import accumulate

from torchprof.analysis import watched
from torchprof.analysis.memory import gpu_capacity_bytes
from torchprof.analysis.replay import UNEVEN_STEPS
from torchprof.analysis.report.model import LOWER_PEAK, SMALLEST_SHARE, Report
from torchprof.analysis.report.section import Section
from torchprof.analysis.run_time import per_second
from torchprof.analysis.step_kinds import work_ns
from torchprof.analysis.summary import percentiles_us
from torchprof.data.run_steps import DECODE, INFERENCE
from torchprof.data.units import count, duration, metric, percent, plural, size

HOST_BOUND_PCT = 50
NOTABLE_PCT = 10  # of the critical path
_LIMITS = {
    "host": "the host",
    "gpu": "the GPU",
    "data": "data loading",
    "communication": "communication",
}


@dataclass(frozen=True)
class GpuUse:
    busy_pct: float
    idle_us: float | None = None  # per step; it and its causes need a timeline
    idle_by_cause_us: dict[str, float] | None = None
    host_bound: bool | None = None


def title(report: Report) -> Section:
    run, summary, left_out = report.snapshot.run, report.summary, report.snapshot.warmup_steps
    parts = report.recorded.parts
    counts = accumulate(part.steps for part in parts)
    left_out_us = sum(p.wall_ns for p, n in zip(parts, counts, strict=True) if n <= left_out) / 1e3
    left_out_us *= bool(left_out)
    steps = (
        plural(summary.steps, f"{report.kind} " * report.has_other_kinds + "step")
        if summary.steps
        else ""
    )
    if summary.steps != summary.recorded_steps:
        steps = f"{summary.recorded_steps:,} of {steps} recorded"
    if left_out:
        time = f", {duration(left_out_us)}," if left_out_us > 1e6 else ""
        steps += f" ({left_out} of warm-up{time} left out)"
    devices = ", ".join(dict.fromkeys(gpu.name for gpu in run.gpus if report.on_gpu))
    rank = "" if run.rank is None else f"rank {run.rank}"
    recorded_any = bool(summary.recorded_steps or not summary.steps)  # else the device is unknown
    pieces = ["torchprof", run.name, rank, devices or "CPU" * recorded_any, steps]
    warmup = {"steps": left_out, "time_us": left_out_us}
    return Section(["  ".join(filter(None, pieces))], {"warmup": warmup})


def _gpu_use(report: Report) -> GpuUse | None:
    """Of the busiest GPU. Without a timeline, it is the mean of them all."""
    unprofiled = report.true.unprofiled
    if idle := report.review.idle:
        host_bound = idle.busy_pct < HOST_BOUND_PCT
        return GpuUse(idle.busy_pct, idle.total_us, idle.by_cause_us, host_bound)
    return GpuUse(unprofiled.gpu_busy_pct) if unprofiled and unprofiled.gpu_busy_pct else None


def _limit_sentence(report: Report) -> str:
    shares = report.true.critical_path_pct
    if not shares or not report.snapshot.total.steps:
        return ""
    (first, pct), *rest = shares.items()
    others = "".join(f", {_LIMITS[one]} {percent(n)}" for one, n in rest if n >= NOTABLE_PCT)
    name = _LIMITS[first]
    return (
        f"{name[0].upper()}{name[1:]} limits the step: {percent(pct)} of its critical path{others}."
    )


def _idle_sentence(gpu: GpuUse | None, has_steps: bool) -> str:
    if not gpu or not gpu.idle_us or gpu.busy_pct > 100 * (1 - SMALLEST_SHARE):
        return ""
    causes = ", ".join(
        f"{cause} {duration(time)}"
        for cause, time in (gpu.idle_by_cause_us or {}).items()
        if time >= 0.02 * gpu.idle_us
    )
    advice = " Faster kernels will not help yet." if gpu.host_bound else ""
    return f"The GPU idles {duration(gpu.idle_us)}{' a step' * has_steps}: {causes}.{advice}"


def _without_unit_of(other: str, figure: str) -> str:
    return figure.removesuffix(f" {other.partition(' ')[2]}")


def _peak(report: Report) -> str:
    """Between sampling's windows only the bytes at the steps' ends are known."""
    unrecorded = watched.most_gpu_bytes(report.with_peak)
    is_higher = (1 - LOWER_PEAK) * unrecorded > report.peak_bytes
    if not report.peak_bytes and not is_higher:
        return ""
    peak, capacity = size(report.peak_bytes or unrecorded), gpu_capacity_bytes(report.with_peak)
    if capacity:
        peak = f"{_without_unit_of(size(capacity), peak)} of {size(capacity)}"
    if not report.peak_bytes:
        return f"Peak at least {peak}"
    if is_higher:
        return f"Peak {peak} (over {size(unrecorded)} unrecorded)"
    steady = report.steady_peak_bytes
    return f"Peak {peak}" + (f" (steady {size(steady)})" if steady else "")


def _between_steps(report: Report) -> str:
    """An inference step ends with its call, but the work up to the next is summed with it."""
    total = report.snapshot.total
    between_ns = work_ns(total, report.snapshot.processes) - (total.steps_ns or total.wall_ns)
    if report.kind != INFERENCE or report.keep_warmup or between_ns < 0.2 * total.wall_ns:
        return ""
    between = duration(report.per_step(between_ns / 1e3))
    return f"Operators take at least {between} more between two steps, which the tables include."


def headline(report: Report) -> Section:
    summary, gpu, mean_us = report.summary, _gpu_use(report), report.review.step_us
    true, recorded = report.true, ""
    own = true.unprofiled
    pieces = [f"Wall {duration(summary.wall_time_us or None)}"]
    if summary.steps and not summary.wall_time_us:  # they were only timed
        pieces = []
    if times := percentiles_us(report.snapshot.steps):
        low, median, high = map(duration, times)
        spread = f"p10 {_without_unit_of(median, low)}, p90 {_without_unit_of(median, high)}"
        if mean_us > UNEVEN_STEPS * times.p50_us:  # the tables below have means
            spread = f"mean {duration(mean_us)}"
        noun = f"Step ({report.kind})" if report.has_other_kinds else "Step"
        pieces = [f"{noun} {median} ({spread})"]
        if own and (own.measured or abs(own.step_time_us / times.p50_us - 1) > SMALLEST_SHARE):
            pieces = [f"{noun} {duration(own.step_time_us)}"]
            source = "Measured" if own.measured else "Estimated"
            source += " with the GPU's backlog" if true.is_trace else " without the profiler"
            recorded = f"{source}; recorded {median} ({spread})."
    if gpu:
        pieces.append(f"GPU busy {percent(gpu.busy_pct)}")
    pieces += filter(None, [_peak(report)])

    each = {n: report.per_step(getattr(summary, n)) for n in ("op_calls", "kernels", "flops")}
    counts = {"operator": each["op_calls"], "kernel": each["kernels"] or None}
    work = [f"{count(n)} {noun}{'s' * (n != 1)}" for noun, n in counts.items() if n is not None]
    if summary.flops:
        work.append(metric(each["flops"], "FLOP"))
    used_pct = summary.flops_utilization_pct and summary.flops_utilization_pct * true.slowdown
    if used_pct is not None:
        work[-1] += f" ({percent(used_pct)} of the GPU's peak rate)"
    has_steps = summary.recorded_steps > 0
    work *= has_steps or not summary.steps  # unknown where they were only timed
    measured = per_second(report.snapshot, report.kind)
    rates = {unit: rate and rate * true.speedup for unit, rate in measured.items()}
    rates_line = ", ".join(f"{count(round(r) if r > 99 else r)} {u}" for u, r in rates.items() if r)
    rates_line *= report.kind != DECODE  # the line about generation has it
    work_line = f"{'Per step' if has_steps else 'In all'}: {', '.join(work)}" if work else ""
    return Section(
        [
            "   ".join(pieces),
            recorded,
            " ".join(filter(None, [_limit_sentence(report), _idle_sentence(gpu, has_steps)])),
            "   ".join(filter(None, [work_line, rates_line and f"Per second: {rates_line}"])),
            _between_steps(report),
        ],
        {
            "step_time": times and times._asdict(),
            "per_step": {"wall_time_us": mean_us, **each},
            "unprofiled": own,
            "flops_utilization_pct": used_pct,
            "critical_path_pct": true.critical_path_pct,
            "gpu": gpu,
            "throughput": {f"{unit}_per_s": rate for unit, rate in rates.items()},
        },
    )
