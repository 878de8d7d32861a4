"""The totals of a snapshot, its steps, and how much of it was warm-up."""

from dataclasses import dataclass, replace

import numpy as np

from torchprof import _core
from torchprof.analysis.rows import groups, rows
from torchprof.data.slow_steps import SLOW_STEP
from torchprof.data.snapshot import Part, Snapshot
from torchprof.data.table import CPU, PHASES, Kind
from torchprof.data.units import duration

LONG_TAIL = 0.05  # of the wall time
SHORTEST_TAIL_NS = 20_000_000


@dataclass(frozen=True)
class Summary:
    """Totals over the recorded steps. A figure is None where it is unknown."""

    wall_time_us: float
    steps: int
    recorded_steps: int
    op_calls: int | None
    kernels: int | None
    copies: int | None
    memsets: int | None
    gpu_time_us: float | None
    gpu_busy_us: float | None
    gpu_span_us: float | None
    comm_overlap_pct: float | None
    flops: int | None
    start_bytes: int | None
    peak_bytes: int | None
    reserved_bytes: int | None
    flops_utilization_pct: float | None


@dataclass(frozen=True)
class Step:
    index: int
    wall_time_us: float
    gpu_time_us: float | None
    live_bytes: int | None


def summarize(snapshot: Snapshot) -> Summary:
    total, detail = snapshot.total, snapshot.run.detail
    table = total.table
    overall = next(iter(rows(snapshot)), None)
    memory = total.memory.get(snapshot.main_device)
    no_bytes = 0 if detail.memory else None
    comm_ns = int(table["comm_ns"].sum())

    def calls(kind: Kind, known: bool) -> int | None:
        return int(table["calls"][table["kind"] == kind].sum()) if known else None

    def gpu_us(nanoseconds: int) -> float | None:
        return nanoseconds / 1e3 if detail.gpu else None

    utilization = None
    if overall and overall.peak_flops_pct and overall.gpu_time_us and total.wall_ns:
        gpus = int(np.count_nonzero(groups(snapshot, "rank", "device")["self"]["gpu_ns"]))
        gpus = max(gpus, snapshot.processes)  # many ranks share one tree
        utilization = overall.peak_flops_pct * 1e3 * overall.gpu_time_us / (total.wall_ns * gpus)
    return Summary(
        wall_time_us=total.wall_ns / 1e3,
        steps=total.steps + snapshot.unrecorded_steps,
        recorded_steps=total.steps,
        op_calls=calls(Kind.OP, detail.ops),
        kernels=calls(Kind.KERNEL, detail.gpu),
        copies=calls(Kind.COPY, detail.gpu),
        memsets=calls(Kind.MEMSET, detail.gpu),
        gpu_time_us=gpu_us(int(table["gpu_ns"].sum())),
        gpu_busy_us=gpu_us(int(table["busy_ns"].sum())),
        gpu_span_us=gpu_us(total.gpu_span_ns) or None,
        comm_overlap_pct=100 * int(table["overlap_ns"].sum()) / comm_ns if comm_ns else None,
        flops=overall.flops if overall else None,
        start_bytes=memory.start_bytes if memory else no_bytes,
        peak_bytes=memory.peak_bytes if memory else no_bytes,
        reserved_bytes=memory.reserved_bytes if memory and snapshot.main_device != CPU else None,
        flops_utilization_pct=utilization,
    )


def recorded_steps(snapshot: Snapshot) -> list[Step]:
    detail = snapshot.run.detail
    on_cpu = snapshot.main_device == CPU
    return [
        Step(
            index=index,
            wall_time_us=(end - start) / 1e3,
            gpu_time_us=gpu_ns / 1e3 if detail.gpu else None,
            live_bytes=(cpu_bytes if on_cpu else gpu_bytes) if detail.memory else None,
        )
        for index, start, end, gpu_ns, cpu_bytes, gpu_bytes, *_ in snapshot.steps.tolist()
    ]


def steps(snapshot: Snapshot) -> list[Step]:
    """With sampling, also those between the windows, of which only the wall time is known."""
    listed = {
        index: Step(index, (end - start) / 1e3, None, None)
        for index, start, end in snapshot.step_times.tolist()
    }
    if not listed:
        return recorded_steps(snapshot)
    listed |= {step.index: step for step in recorded_steps(snapshot)}
    return [listed[index] for index in sorted(listed)]


def sampling_overhead_pct(snapshot: Snapshot) -> float | None:
    """The share of a sampled run's time that went to the profiler, by its own account."""
    account = snapshot.sampling
    if account is None or not account.wall_ns:
        return None
    return 100 * sum(account.costs_ns.values()) / account.wall_ns


def step_percentiles_us(snapshot: Snapshot) -> tuple[float, float, float] | None:
    """The 10th, 50th and 90th, of the steps' wall times."""
    if not len(snapshot.steps):
        return None
    walls = (snapshot.steps["end"] - snapshot.steps["start"]) / 1e3
    low, median, high = np.sort(walls)[
        np.round((len(walls) - 1) * np.array([0.1, 0.5, 0.9])).astype(int)
    ]
    return float(low), float(median), float(high)


def outside_calls_us(snapshot: Snapshot) -> float:
    """The wall time in no operator, module or region: the program's own Python, and its waits."""
    total = snapshot.total
    return max(0, total.wall_ns * snapshot.processes - int(total.table["cpu_ns"].sum())) / 1e3


def unknown_work_pct(snapshot: Snapshot) -> float | None:
    """The share of GPU time in operators that have no formula for their FLOPs."""
    own = groups(snapshot)["self"]
    gpu_ns = int(own["gpu_ns"].sum())
    if not gpu_ns or not snapshot.run.detail.flops:
        return None
    return 100 * (1 - int(own["formula_gpu_ns"].sum()) / gpu_ns)


def _warmup_parts(snapshot: Snapshot) -> int:
    """The first step, and every leading part that is slow or that compiles, up to half the steps.
    The last part is never warm-up."""
    percentiles = step_percentiles_us(
        replace(snapshot, steps=snapshot.steps[len(snapshot.steps) // 2 :])
    )
    if snapshot.run.warmed_up or snapshot.warmup_steps or percentiles is None:
        return 0
    chosen = steps_so_far = 0
    for count, part in enumerate(snapshot.parts[:-1], 1):
        steps_so_far += part.steps
        if 2 * steps_so_far > snapshot.total.steps:
            break
        slow = part.wall_ns > SLOW_STEP * 1e3 * percentiles[1] * part.steps
        compiles = (part.table["phase"] == PHASES.index("compile")).any()
        if count == 1 or compiles or (slow and chosen == count - 1):
            chosen = count
    return chosen


def warmup_us(snapshot: Snapshot) -> float:
    return sum(part.wall_ns for part in snapshot.parts[: _warmup_parts(snapshot)]) / 1e3


def _tail_ns(snapshot: Snapshot) -> int:
    """The time after the last step, short of what the GPU still had to do of the steps."""
    last, steps = snapshot.parts[-1], snapshot.steps
    if snapshot.sampling or not len(steps) or last.steps > len(steps):
        return 0
    walls = steps["end"] - steps["start"]
    backlog_ns = max(0, int(steps["gpu_ns"].sum()) // snapshot.processes - int(walls.sum()))
    return max(0, last.wall_ns - int(walls[len(walls) - last.steps :].sum()) - backlog_ns)


def _without_tail(snapshot: Snapshot) -> Snapshot:
    """Such as saving the model, or a final evaluation. The last part's steps go with it."""
    *parts, last = snapshot.parts
    after_ns, count = _tail_ns(snapshot), len(snapshot.steps) - last.steps
    long = after_ns > max(LONG_TAIL * snapshot.total.wall_ns, SHORTEST_TAIL_NS)
    if not long or count < 1 or 2 * last.steps > snapshot.warmup_steps + snapshot.total.steps:
        return snapshot
    if snapshot.processes > 1:  # then the last part has the ranks' peaks, whenever they came
        parts.append(Part(0, 0, only_peaks(last.table), last.memory))
    kept = snapshot.steps[:count]
    end, with_steps = int(kept["end"][-1]), f", with the last {last.steps:,}" * bool(last.steps)
    return replace(
        snapshot,
        parts=tuple(parts),
        steps=kept,
        slow_steps=tuple(s for s in snapshot.slow_steps if s.index <= kept["index"][-1]),
        notes=(
            *snapshot.notes,
            f"the {duration(after_ns / 1e3)} after the steps are left out{with_steps}",
        ),
        timeline=tuple(replace(p, end=min(p.end, end)) for p in snapshot.timeline if p.start < end),
    )


def _without_leading_parts(snapshot: Snapshot) -> Snapshot:
    count = _warmup_parts(snapshot)
    if count == 0:
        return snapshot
    dropped = sum(part.steps for part in snapshot.parts[:count])
    kept = snapshot.steps[-min(snapshot.total.steps - dropped, _core.MAX_STEPS) :]
    start = int(kept["start"][0])
    # The list of steps may have lost its oldest, and a schedule leaves gaps in it.
    first_kept = int(kept["index"][0]) - (snapshot.total.steps - dropped - len(kept))
    return replace(
        snapshot,
        parts=snapshot.parts[count:],
        steps=kept,
        slow_steps=tuple(
            step for step in snapshot.slow_steps if step.index - step.steps + 1 >= first_kept
        ),
        warmup_steps=dropped,
        curves={
            device: points[points["time"] >= start] for device, points in snapshot.curves.items()
        },
        timeline=tuple(
            replace(piece, start=max(piece.start, start))
            for piece in snapshot.timeline
            if piece.end > start
        ),
    )


def without_warmup(snapshot: Snapshot) -> Snapshot:
    """And without a long tail after the steps."""
    return _without_tail(_without_leading_parts(snapshot))
