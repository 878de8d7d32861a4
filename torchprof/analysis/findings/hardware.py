"""Checks on how kernels use the card, from their launch sizes and from hardware counters."""

import numpy as np

from torchprof import _core
from torchprof.analysis.counters import COLUMNS, activity
from torchprof.analysis.findings.context import Amounts, FindingContext
from torchprof.analysis.findings.finding import Finding, NotCheckedError, Proposal
from torchprof.analysis.kernel_limits import multiprocessors, parse_launch, peak_bytes_per_ns
from torchprof.analysis.kernels import short_kernel_name
from torchprof.data.table import Kind
from torchprof.data.units import duration, plural, size

SHORT_KERNEL_NS = 10_000  # such a kernel mostly starts and ends, which no larger grid shortens
ALONE = 0.8  # of a kernel's time, in which no other was running
EXCESS = 3  # times the bytes that an operator needs
BUSY_MEMORY = 0.4  # of the peak bandwidth; far below it, traffic is not what takes the time
REACHABLE = 0.85  # of the peak bandwidth, by a kernel that streams
NAME_LETTERS = 40


def _blocks(context: FindingContext) -> Amounts:
    """For each node, the size of its grid; 0 if it has none, or is small on purpose."""
    texts, inverse = np.unique(context.table["launch_sizes"], return_inverse=True)
    launches = [parse_launch(context.strings[text]) for text in texts.tolist()]
    blocks = np.array([launch.blocks if launch else 0 for launch in launches], float)[inverse]
    names = np.unique(context.table["name"][blocks > 0]).tolist()
    collectives = [name for name in names if _core.is_collective_kernel(context.strings[name])]
    # cuDNN's batch norms take a block for each channel, whatever the batch. See memory-format.
    fixed = context.named("spin_kernel|bn_(fw|bw)\\w*_1C11", Kind.KERNEL)
    return np.where(fixed | np.isin(context.table["name"], collectives), 0, blocks)


def _memory_share(context: FindingContext, peak: float) -> Amounts:
    """For each kernel, the share of the peak bandwidth that it is known to use: by the counters, or
    else by its operator's formula."""
    table, has_formula = context.table, context.bytes_moved > 0
    op_ns = context.totals(has_formula, table["gpu_ns"])
    needed = np.append(context.bytes_moved / np.maximum(op_ns, 1), 0)[context.owners(has_formula)]
    measured = 1024 * table["dram_kib"].astype(float) / np.maximum(table["counted_ns"], 1)
    return np.where(table["counted_ns"] > 0, measured, needed) / peak


def small_grid(context: FindingContext) -> Finding | None:
    sms, peak = multiprocessors(context.snapshot), peak_bytes_per_ns(context.snapshot)
    if not sms:
        raise NotCheckedError("the kind of GPU is unknown")
    table, blocks = context.table, _blocks(context)
    time_ns = table["busy_ns"].astype(float)
    # A few blocks can be enough to keep the memory busy, and then more would not help.
    least_share = np.maximum(blocks / sms, _memory_share(context, peak) if peak else 0)
    small = (blocks > 0) & (least_share < 0.5) & (time_ns >= ALONE * table["gpu_ns"])
    # A kernel that modules share has a row for each, and only the first has its calls.
    least_ns = np.maximum(least_share * time_ns, SHORT_KERNEL_NS * table["calls"].astype(float))
    savings = np.where(small & (table["calls"] > 0), np.maximum(time_ns - least_ns, 0), 0)
    saves_us = context.per_step(savings.sum()) / 1e3
    if not context.matters(saves_us):
        return None
    alike = table["name"] == np.bincount(table["name"], savings).argmax()
    worst = int((savings * alike).argmax())
    name = short_kernel_name(context.text("name", worst)).partition("<")[0].partition("(")[0]
    return Finding(
        id="small-grid",
        where=context.where(savings * alike),
        message=f"Kernels whose grids leave most of the {sms} SMs idle take "
        f"{duration(context.per_step(time_ns[savings > 0].sum()) / 1e3)} {context.each_step}. "
        f"The costliest is {name[:NAME_LETTERS]}, with {plural(int(blocks[worst]), 'block')}.",
        fix=(
            "Give it more independent work: a larger batch, several such calls as one, or a long "
            "dimension split into several."
        ),
        saves_us=saves_us,
    )


def excess_traffic(context: FindingContext) -> Proposal | None:
    context.require("ops", "flops")
    peak, table = peak_bytes_per_ns(context.snapshot), context.table
    if not peak:
        raise NotCheckedError("the kind of GPU is unknown")
    needed = context.bytes_moved
    ops = (table["kind"] == Kind.OP) & (needed > 0)
    sums = {name: context.totals(ops, table[name].clip(0)) for name in COLUMNS}
    savings, moved = np.zeros(len(table)), np.zeros(len(table))
    for node in np.flatnonzero(ops & (1024 * sums["dram_kib"] > EXCESS * needed)).tolist():
        found = activity({name: int(column[node]) for name, column in sums.items()})
        time_ns = sums["gpu_ns"][node]
        if found and found.dram_bytes > BUSY_MEMORY * peak * time_ns:
            computing = max(found.tensor_active_pct, found.issue_pct) / 100
            if computing < found.dram_bytes / (peak * time_ns):
                savings[node] = max(0, time_ns - max(needed[node] / peak, computing * time_ns))
                moved[node] = found.dram_bytes
    saves_us = context.per_step(savings.sum()) / 1e3
    if not context.matters(saves_us):
        return None
    worst = int(np.bincount(table["name"], savings).argmax())
    alike = (table["name"] == worst) & (savings > 0)
    finding = Finding(
        id="excess-traffic",
        where=context.where(savings * alike),
        message=f"{context.strings[worst]} moves {size(context.per_step(moved[alike].sum()))} "
        f"{context.each_step} through the GPU's memory, where its inputs and outputs are "
        f"{size(context.per_step(needed[alike].sum()))}.",
        fix=(
            "Memory is read 32 bytes or more at a time, so strided or scattered access wastes the "
            "rest. Keep the data contiguous along the dimension that is read, or sort the indices."
        ),
        saves_us=saves_us,
    )
    after = context.shortened(savings > 0, (sums["gpu_ns"] - savings) / REACHABLE)
    return Proposal(finding, context.change(gpu=after))
