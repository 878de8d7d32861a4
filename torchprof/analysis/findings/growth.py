"""The check on leaks: those that the ledger sees, and else those that only the light level does."""

import numpy as np

from torchprof.analysis import watched
from torchprof.analysis.findings import memory
from torchprof.analysis.findings.context import FindingContext
from torchprof.analysis.findings.finding import SMALLEST_SHARE, Finding, NotCheckedError
from torchprof.data.columns import Rows
from torchprof.data.run_steps import DECODE
from torchprof.data.table import CPU, Integers
from torchprof.data.units import size

MIB = 1 << 20
PARTS = 5  # of the run; the least memory must rise from each to the next
EVENNESS = 0.4  # of the mean rise, for each of them: a heap that settles rises less and less
LEAST_BYTES, LARGE_BYTES = 32 * MIB, MIB // 8
STEPS_TO_FILL_THE_HEAP = 1000  # until then, a leak may use memory that is free but resident
# What the profiler itself may add: its lists and timeline, each node, and each window on a GPU.
OWN_BYTES, NODE_BYTES, WINDOW_BYTES = 16 * MIB, 400, MIB // 2


def _steady_rise(indices: Integers, steps: Integers, sizes: Integers) -> tuple[float, float] | None:
    """Bytes in all and for each step; 0 unless they keep rising, and None with too few steps."""
    indices, steps, sizes = (one[sizes > 0] for one in (indices, steps, sizes))
    passed = np.cumsum(steps, dtype=float) - steps
    parts = (PARTS * passed // max(float(steps.sum(dtype=float)), 1)).astype(int)
    if len(np.unique(parts)) < PARTS:
        return None
    lows = [
        int(np.flatnonzero(parts == part)[sizes[parts == part].argmin()]) for part in range(PARTS)
    ]
    rises = np.diff(sizes[lows].astype(float))
    if rises.min() <= EVENNESS * max(rises.mean(), 0):
        return 0, 0
    total = float(rises.sum())
    return total, total / max(int(indices[lows[-1]] - indices[lows[0]]), 1)


def _rise(periods: Rows, column: str) -> tuple[float, float] | None:
    return _steady_rise(periods["index"], periods["steps"], periods[column])


def _forecast(per_step: float, free_bytes: int) -> str:
    left = free_bytes / per_step
    return f", and will be full in {left:,.0f} steps" * (0 < left < memory.MOST_STEPS_TO_FORECAST)


def _on_gpu(context: FindingContext, periods: Rows) -> Finding | None:
    """Between windows only the allocator's total is known."""
    total, per_step = _rise(periods, "allocated_bytes") or (0, 0)
    highest = int(periods["allocated_bytes"].max())
    if not context.snapshot.unrecorded_steps or total <= max(SMALLEST_SHARE * highest, MIB):
        return None
    capacity = min((gpu.total_bytes for gpu in context.run.gpus), default=0)
    context.whole_bytes["memory-growth"] = max(highest, context.peak_bytes)
    return Finding(
        id="memory-growth",
        where=None,
        message=f"Live memory on the GPU grows by {size(per_step)} a step"
        f"{_forecast(per_step, capacity - max(highest, context.peak_bytes))}.",
        fix="Keep numbers, not tensors. A short recording of every step shows where they are made.",
        saves_bytes=min(round(per_step * int(periods["steps"].sum())), highest),
    )


def _resident(context: FindingContext, periods: Rows) -> Finding | None:
    """Without mapped files, whose pages come in as a dataset is read."""
    snapshot, steps = context.snapshot, context.snapshot.steps
    total, per_step = _rise(periods, "anonymous_bytes") or (0, 0)
    sees_tensors = context.run.detail.memory and not snapshot.unrecorded_steps
    if total and sees_tensors and len(steps) >= PARTS:
        first, *_, last = (int(part.min()) for part in np.array_split(steps["cpu_bytes"], PARTS))
        explained = max(last - first, 0)
        if explained > LARGE_BYTES * len(steps):  # malloc may keep each copy of a growing tensor
            explained = max(explained, int(np.maximum(steps["cpu_bytes"] - first, 0).sum()))
        unexplained = max(0, 1 - explained / total)
        total, per_step = total * unexplained, per_step * unexplained
    windows = snapshot.sampling.windows if snapshot.sampling and context.run.gpus else 0
    own_bytes = OWN_BYTES + NODE_BYTES * len(context.table) + WINDOW_BYTES * windows
    if total - own_bytes < LEAST_BYTES or not snapshot.light:
        return None
    peak = context.whole_bytes["memory-growth"] = snapshot.light.peak_resident_bytes
    message = f"The process's resident memory grows by {size(per_step)} a step"
    message += " that no operator allocated" * sees_tensors
    message += _forecast(per_step, context.run.cpu_memory_bytes - peak)
    kept = "arrays, deep copies" if sees_tensors else "tensors, arrays, copies"
    return Finding(
        id="memory-growth",
        where=None,
        message=f"{message}.",
        fix=f"Look for {kept} or Python objects that each step keeps; tracemalloc shows many.",
        saves_bytes=min(round(per_step * int(periods["steps"].sum())), peak),
    )


def memory_growth(context: FindingContext) -> Finding | None:
    snapshot, not_checked = context.snapshot, None
    try:
        if finding := memory.memory_growth(context):
            return finding
    except NotCheckedError as reason:
        not_checked = reason
    # A cache grows from one decode step to the next.
    periods = watched.steady_periods(snapshot)[
        : None if watched.only_kind(snapshot) != DECODE else 0
    ]
    if len(periods) and (finding := _on_gpu(context, periods) or _resident(context, periods)):
        return finding
    on_cpu = snapshot.main_device == CPU and not context.on_gpu
    is_flat = _rise(periods, "anonymous_bytes" if on_cpu else "allocated_bytes") == (0, 0)
    is_sure = is_flat and (not on_cpu or periods["steps"].sum() >= STEPS_TO_FILL_THE_HEAP)
    if not_checked and not (snapshot.unrecorded_steps and is_sure):
        raise not_checked
    return None
