"""Checks on how the host keeps the GPU fed."""

from collections import Counter
from dataclasses import replace

import numpy as np

from torchprof.analysis.findings.context import FindingContext, Mask, place
from torchprof.analysis.findings.finding import Finding, Proposal
from torchprof.analysis.findings.uncompiled import in_model
from torchprof.analysis.idle import CAUSES, Idle
from torchprof.analysis.module_tree import folded
from torchprof.analysis.replay import Change, Replay
from torchprof.analysis.segments import nearest
from torchprof.data.table import PHASES, Kind
from torchprof.data.timeline import attribute
from torchprof.data.units import count, duration, percent, plural, size

LARGE_COPY_BYTES = 1 << 20
# CUDA and its libraries start up inside their first cudaMalloc or cudaFree, which takes this long.
STARTUP_CALL_NS = 100_000_000
STARVED_SHARE = 0.25  # of the step, in which the GPU waits for launches
GRAPH_HOST_TIME = 0.01  # what launching a graph leaves of the host's time
PINNED_RATES = {9: 50, 8: 24, 0: 12}  # GB/s over PCIe, from each compute capability on
_READS = ("aten::item", "aten::is_nonzero", "aten::_local_scalar_dense", "aten::equal")
_COPIES = ("aten::to", "aten::_to_copy", "aten::copy_")


def _stalls(idle: Idle, *kinds: str) -> int:
    return sum(int(segment.stalls(*kinds).sum()) for segment, _ in idle.segments)


def _recurs(idle: Idle, times: int) -> bool:
    return times >= max(2, idle.steps / 2)


def _how_often(idle: Idle, times: int) -> str:
    rate = round(times / idle.steps, 1)
    return "once" if rate == 1 else f"{count(rate)} times"


def _culprit(idle: Idle, cause: str) -> tuple[str | None, str]:
    """The line and module that cause most of this idle time, and the operator there."""
    times: Counter[tuple[str, str, str]] = Counter()
    for segment, gaps in idle.segments:
        events, strings = segment.events, segment.strings
        own = gaps[(gaps["cause"] == CAUSES.index(cause)) & (gaps["event"] >= 0)]
        blamed = own["event"]
        lines = np.where(events["kind"] == Kind.MARKER, attribute(events, "line"), 0)[blamed]
        ops = np.append(events["name"].astype(np.int64), 0)[segment.ops[blamed]]
        keys = np.column_stack([lines, segment.modules[blamed], ops])
        sites, inverse = np.unique(keys, axis=0, return_inverse=True)
        sums = np.bincount(inverse.ravel(), own["end"] - own["start"], len(sites))
        for (line, module, op), time in zip(sites.tolist(), sums.tolist(), strict=True):
            times[strings[line], folded(strings[module]), strings[op]] += time
    line, module, op = max(times, key=times.__getitem__, default=("", "", ""))
    return place(line, module), op


def _without(replay: Replay, calls: Mask) -> Change:
    """Those calls take no time, and do not wait for the GPU."""
    return Change(*np.tile(np.where(calls, 0.0, 1.0), (3, 1)))


def _without_waits(replay: Replay, where: str | None) -> Change:
    """Without the waits at one place, and the copies that an operator makes with them."""
    strings, waits = replay.snapshot.strings, np.flatnonzero(replay.stalls("wait"))
    lines, modules = (
        attribute(replay.events[waits], "line"),
        replay.each(lambda s: s.modules)[waits],
    )
    sites = zip(lines.tolist(), modules.tolist(), strict=True)
    waits = waits[[place(strings[n], folded(strings[module])) == where for n, module in sites]]
    ops = replay.indices(lambda segment: segment.ops)
    chosen = np.isin(ops, ops[waits]) & (ops >= 0)
    chosen[waits] = True
    return _without(replay, chosen)


def host_sync(context: FindingContext) -> Proposal | None:
    idle = context.require_idle()
    saves_us, waits = idle.by_cause_us.get("synchronisation", 0), _stalls(idle, "wait")
    if not context.matters(saves_us) or not _recurs(idle, waits):
        return None
    where, op = _culprit(idle, "synchronisation")
    fix = "Keep shapes independent of the data: use torch.where, not masks or nonzero."
    if not op:
        fix = "Synchronise only where the result is needed."
    elif op in _READS:
        fix = "Keep values on the device, as in total += loss.detach(), and read them seldom."
    elif op in _COPIES:
        fix = "Use tensor.to(device, non_blocking=True) and pinned memory, or keep it there."
    finding = Finding(
        id="host-sync",
        where=where,
        message=f"The host waits for the GPU {_how_often(idle, waits)} {context.each_step}, "
        f"chiefly in {op or 'an explicit synchronize'}, and the GPU then has nothing to do.",
        fix=fix,
        saves_us=saves_us,
    )
    replay = context.true.replay
    return Proposal(finding, _without_waits(replay, where) if replay else None)


def launch_bound(context: FindingContext) -> Proposal | None:
    idle = context.require_idle()
    kernels = np.concatenate(
        [s.events[s.inside & (s.events["kind"] == Kind.KERNEL)] for s, _ in idle.segments]
    )
    gaps = np.concatenate([own for _, own in idle.segments])
    gaps = gaps[gaps["cause"] == CAUSES.index("launch overhead")]
    starved_us = float((gaps["end"] - gaps["start"])[gaps["queued"] == 0].sum()) / (
        1e3 * idle.steps
    )
    if not len(kernels) or starved_us < STARVED_SHARE * idle.step_us:
        return None
    median_us = float(np.median(kernels["end"] - kernels["start"])) / 1e3
    launches = np.where(context.table["kind"] == Kind.KERNEL, context.table["calls"], 0)
    finding = Finding(
        id="launch-bound",
        where=context.outermost(launches),
        message="The host cannot keep up with "
        f"{plural(round(context.per_step(launches.sum())), 'kernel')} "
        f"{context.each_step} of typically {duration(median_us)}: the GPU is "
        f"{percent((context.true.typical_idle or idle).busy_pct)} busy.",
        fix='Try CUDA graphs, as with model = torch.compile(model, mode="reduce-overhead"), or a '
        "larger batch.",
        saves_us=idle.total_us - idle.by_cause_us.get("data loading", 0),
    )
    if not (replay := context.true.replay):
        return Proposal(finding, None)
    # A graph has the model's work. One of the whole step, or without a model, has all operators'.
    captured, events = in_model(replay), replay.events
    if replay.graph_launches.any():
        fix = "It replays CUDA graphs already. Capture the whole step in one, with torch.cuda.graph"
        finding = replace(finding, fix=f"{fix}, or use a larger batch.")
        captured |= nearest(replay.callers, events["kind"] == Kind.OP) >= 0
        captured &= events["phase"] != PHASES.index("data")
    elif not captured.any():
        captured = nearest(replay.callers, events["kind"] == Kind.OP) >= 0
        captured |= events["kind"] == Kind.PROCESS
    host = np.where(captured & ~replay.graph_launches, GRAPH_HOST_TIME, 1)
    gaps = np.where(np.append(captured, False)[replay.callers], 0.0, 1.0)
    return Proposal(finding, replay.unchanged._replace(host=host, gaps=gaps))


def pageable_copy(context: FindingContext) -> Proposal | None:
    table = context.table
    copies = context.named("Pageable", Kind.COPY)
    copies &= context.bytes_moved >= LARGE_COPY_BYTES * table["calls"]
    calls = int(table["calls"][copies].sum())
    saves_us = context.per_step(table["busy_ns"][copies].sum()) / 1e3  # what no other work covered
    if calls < max(2, context.steps / 2) or not context.matters(saves_us):
        return None
    uploads = "HtoD" in context.text("name", int(np.where(copies, table["gpu_ns"], 0).argmax()))
    finding = Finding(
        id="pageable-copy",
        where=context.where(np.where(copies, table["gpu_ns"], 0)),
        message=f"{size(context.per_step(context.bytes_moved[copies].sum()))} "
        f"{context.each_step} go {'from' if uploads else 'to'} pageable host memory.",
        fix="Try DataLoader(..., pin_memory=True) with .to(device, non_blocking=True), or make "
        "the tensors on the device."
        if uploads
        else "Copy into a pinned tensor with non_blocking=True.",
        saves_us=saves_us,
    )
    major = max((gpu.major for gpu in context.run.gpus), default=0)
    rate = next(rate for oldest, rate in PINNED_RATES.items() if major >= oldest)
    change = context.change(gpu=context.shortened(copies, context.bytes_moved / rate))
    if change and (replay := context.true.replay):
        ops = replay.indices(lambda segment: segment.ops)
        inside = np.isin(ops, ops[change.gpu < 1]) & (ops >= 0)
        change = change.plus(_without(replay, inside & (replay.events["kind"] != Kind.COPY)))
    return Proposal(finding, change)


def allocator_churn(context: FindingContext) -> Proposal | None:
    idle = context.require_idle()
    gaps = np.concatenate([own for _, own in idle.segments])
    lengths = (gaps["end"] - gaps["start"])[gaps["cause"] == CAUSES.index("allocation")]
    if not context.snapshot.total.steps:  # then its start-up is not left out as warm-up
        lengths = lengths[lengths < STARTUP_CALL_NS]
    saves_us = float(lengths.sum()) / (1e3 * idle.steps)
    mallocs, frees = _stalls(idle, "malloc"), _stalls(idle, "free")
    if not frees or not _recurs(idle, mallocs + frees) or not context.matters(saves_us):
        return None
    # A free inside an operator means that an allocation failed, and the cache was emptied to retry.
    retries = sum(int((s.stalls("free") & (s.ops >= 0)).sum()) for s, _ in idle.segments)
    expandable = any((s.inside & s.matching("^cuMemMap")).any() for s, _ in idle.segments)
    where, fix = _culprit(idle, "allocation")[0], "Leave torch.cuda.empty_cache() out of the loop."
    if 2 * retries > frees:
        fix = "Memory is nearly full: use less"
        fix += "." if expandable else ", or set PYTORCH_ALLOC_CONF=expandable_segments:True."
    else:
        segment = next(s for s, _ in idle.segments if s.stalls("free").any())
        calls = segment.events[segment.stalls("free") & (segment.events["kind"] == Kind.MARKER)]
        line = np.bincount(attribute(calls, "line"), minlength=1).argmax()
        where = segment.strings[int(line)] or where
    spare = context.memory.reserved_bytes - context.peak_bytes if context.memory else 0
    finding = Finding(
        id="allocator-churn",
        where=where,
        message=f"The allocator asks CUDA for memory {_how_often(idle, mallocs)} "
        f"{context.each_step}, and gives some back {_how_often(idle, frees)}.",
        fix=fix,
        saves_us=saves_us,
        saves_bytes=spare if context.matters(saves_bytes=spare) else None,
    )
    replay = context.true.replay
    return Proposal(finding, _without(replay, replay.stalls("malloc", "free")) if replay else None)
