"""How much of the time the GPUs had work."""

from torchprof.analysis.idle import Idle
from torchprof.analysis.summary import Summary
from torchprof.data.snapshot import Snapshot


def gpu_busy_pct(snapshot: Snapshot, summary: Summary, idle: Idle | None) -> float | None:
    """What the idle time leaves, or without a timeline the mean over the GPUs. None without GPU
    work."""
    if idle:
        return idle.busy_pct
    if not summary.gpu_busy_us or not summary.wall_time_us:
        return None
    return 100 * summary.gpu_busy_us / (summary.wall_time_us * max(len(snapshot.run.gpus), 1))
