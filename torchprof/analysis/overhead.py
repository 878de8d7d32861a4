"""An estimate of what recording cost the program: its events, each at a benchmarked price."""

import numpy as np

from torchprof.analysis.summary import sampling_overhead_pct
from torchprof.data.snapshot import Snapshot
from torchprof.data.table import GPU_KINDS, Kind

# Nanoseconds of the host, on a machine whose yardstick takes YARDSTICK_NS.
YARDSTICK_NS = 60_000
OPERATOR_NS = 250
INPUTS_NS = 130
STACK_NS = 250
MODULE_NS = 150
LAUNCH_NS = 1300
# Of the GPU, for writing a record's times.
RECORD_NS = 1000


def host_cost_us(snapshot: Snapshot) -> float | None:
    """Per process. None for another profiler's trace."""
    run, table = snapshot.run, snapshot.total.table
    if not run.yardstick_ns:
        return None

    def calls(*kinds: Kind) -> int:
        return int(table["calls"][np.isin(table["kind"], kinds)].sum())

    detail = run.detail
    operator_ns = OPERATOR_NS + INPUTS_NS * (detail.shapes or detail.flops or detail.memory)
    cost_ns = (
        calls(Kind.OP, Kind.MARKER) * (operator_ns + STACK_NS * detail.stacks)
        + calls(Kind.MODULE, Kind.REGION) * (MODULE_NS + STACK_NS * detail.stacks)
        + calls(*GPU_KINDS) * LAUNCH_NS
    )
    return cost_ns * run.yardstick_ns / YARDSTICK_NS / (1e3 * snapshot.processes)


def overhead_pct(snapshot: Snapshot) -> float | None:
    """How much longer the recorded time was than it would have been. A sampled run measures it."""
    if snapshot.sampling:
        return sampling_overhead_pct(snapshot)
    cost_us, total = host_cost_us(snapshot), snapshot.total
    if cost_us is None or not total.wall_ns:
        return None
    wall_us, table = total.wall_ns / 1e3, total.table
    if records := int(table["calls"][np.isin(table["kind"], GPU_KINDS)].sum()):
        # The host's time costs nothing while it is ahead, which it seldom is of a half idle GPU.
        busy_us = int(table["busy_ns"].sum()) / (1e3 * snapshot.processes)
        on_gpu_us = records * RECORD_NS / (1e3 * snapshot.processes)
        cost_us = max(cost_us * min(1, 2 * (1 - busy_us / wall_us)), min(on_gpu_us, wall_us / 2))
    return 100 * cost_us / max(wall_us - cost_us, wall_us / 4)
