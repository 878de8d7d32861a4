"""Checks on what holds the memory."""

import re
from collections import Counter

import numpy as np

from torchprof.analysis import watched
from torchprof.analysis.findings.context import Amounts, FindingContext
from torchprof.analysis.findings.finding import Finding, NotCheckedError
from torchprof.analysis.module_tree import folded
from torchprof.data.table import CPU, Integers, Kind
from torchprof.data.units import duration, percent, size

NEARLY_FULL = 0.75
FEWEST_GROWING_STEPS = 5
MOST_STEPS_TO_FORECAST = 100_000
LEAKED_STEPS = 4.5  # a cache that is copied to grow peaks at 4 times its mean size


def _blocks(context: FindingContext, saved: Integers) -> tuple[str, Counter[str]]:
    """The repeated blocks that save the most, and what each of them saves."""
    families: dict[str, Counter[str]] = {}
    sums = np.bincount(context.modules, saved)
    for name in np.flatnonzero(sums).tolist():
        module = context.strings[name]
        numbered = re.match(r".*?\.\d+(?=\.|$)", module)
        block = numbered[0] if numbered else module
        families.setdefault(folded(block), Counter())[block] += int(sums[name])
    return max(families.items(), key=lambda family: family[1].total())


def activation_peak(context: FindingContext) -> Finding | None:
    context.require("memory")
    saved = context.held("activations")
    total = int(saved.sum())
    if 2 * total <= context.peak_bytes or not (
        context.in_phase("backward").any() or context.snapshot.oom
    ):
        return None
    if not context.capacity_bytes and not context.snapshot.oom:
        raise NotCheckedError("the size of the memory is unknown")
    if context.peak_bytes < NEARLY_FULL * context.capacity_bytes and not context.snapshot.oom:
        return None
    family, blocks = _blocks(context, saved)
    repeated = len(blocks) > 1
    # One block is alive while it is recomputed, and the end of backward has a peak of its own.
    lasting = int(context.held("parameters", "optimizer state", "before start").sum())
    gradients = context.per_step(
        context.table["bytes_allocated"][context.named("^gradients$", Kind.MEMORY)].sum()
    )
    next_peak = lasting + int(min(gradients, context.held("parameters").sum()))
    saves_bytes = min(total - repeated * max(blocks.values()), context.peak_bytes - next_peak)
    if not context.matters(saves_bytes=saves_bytes):
        return None
    fix = "Compute it in chunks under torch.utils.checkpoint, or use a smaller batch."
    if repeated:
        roots = [index for index, text in enumerate(context.strings) if text in blocks]
        inside = context.below(
            (context.table["kind"] == Kind.MODULE) & np.isin(context.modules, roots)
        )
        cost_us = (
            context.per_step(context.time_ns[inside & context.in_phase("forward")].sum()) / 1e3
        )
        fix = f"Checkpoint {family}, which costs about {duration(cost_us)} {context.each_step}."
    full = "ran out" if context.snapshot.oom else ""
    full = full or f"is {percent(100 * context.peak_bytes / context.capacity_bytes)} full"
    return Finding(
        id="activation-peak",
        where=family if repeated else context.where(saved),
        message=f"Memory {full}, and {size(total)} of the peak of {size(context.peak_bytes)} is "
        "saved for backward.",
        fix=fix,
        saves_bytes=saves_bytes,
    )


def _live_bytes(context: FindingContext) -> Amounts:
    column = "cpu_bytes" if context.snapshot.main_device == CPU else "gpu_bytes"
    return context.snapshot.steps[column].astype(float)


def _growth_per_step(context: FindingContext) -> float:
    """0 unless the lowest live bytes rise from each fifth of the steps to the next."""
    steps, live = context.snapshot.steps, _live_bytes(context)
    fifths = np.array_split(np.arange(len(live)), FEWEST_GROWING_STEPS)
    lows = [int(fifth[live[fifth].argmin()]) for fifth in fifths]
    if not (np.diff(live[lows]) > 0).all():
        return 0.0
    apart = int(steps["index"][lows[-1]]) - int(steps["index"][lows[0]])
    return float(live[lows[-1]] - live[lows[0]]) / max(apart, 1)


def _kept_bytes(context: FindingContext) -> tuple[Amounts, bool]:
    """For each node, what its module and line hold beyond one step's allocations; and whether any
    of them keeps so many steps' worth that it must be a leak."""
    table = context.table
    held = context.held("activations", "outputs", "temporaries", "gradients")
    lines = table["line"][table["parent"]]
    _, places = np.unique(context.modules * len(context.strings) + lines, return_inverse=True)
    allocated = np.bincount(places, table["bytes_allocated"])[places]
    made, kept = (
        allocated / (context.steps * context.snapshot.processes),
        np.bincount(places, held)[places],
    )
    # What was allocated only once cannot explain steady growth.
    calls = np.where(table["bytes_allocated"] > 0, table["calls"][table["parent"]], 0)
    repeats = np.bincount(places, calls)[places] >= context.steps / 2
    leaks = repeats & (made > 0) & (kept >= LEAKED_STEPS * made)
    chosen = leaks if leaks.any() else repeats & (made > 0) & (kept > made)
    return np.where(chosen, held * (1 - made / np.maximum(kept, 1)), 0), bool(leaks.any())


def memory_growth(context: FindingContext) -> Finding | None:
    context.require("memory")
    snapshot = context.snapshot
    if len(snapshot.steps) < FEWEST_GROWING_STEPS:
        raise NotCheckedError(f"under {FEWEST_GROWING_STEPS} steps")
    if snapshot.sampling and snapshot.main_device == CPU:
        raise NotCheckedError("sampling does not see the CPU's older tensors")
    growth = _growth_per_step(context)
    steps = snapshot.warmup_steps + snapshot.total.steps + snapshot.unrecorded_steps
    peak_bytes = max(context.peak_bytes, watched.most_gpu_bytes(snapshot))
    saves_bytes = min(round(growth * steps), peak_bytes)
    if not context.matters(saves_bytes=saves_bytes):
        return None
    message = f"Live memory grows by {size(growth)} a step"
    if 0 < (left := (context.capacity_bytes - peak_bytes) / growth) < MOST_STEPS_TO_FORECAST:
        message += f", and will be full in {left:,.0f} steps"
    kept_bytes, leaking = _kept_bytes(context)
    where, fix = (
        context.where(kept_bytes),
        "Keep numbers, not tensors: detach() frees only the graph.",
    )
    if not leaking and not context.in_phase("backward").any():
        # A tensor that each step replaces with a larger one is a cache: a leak only if never freed.
        curve, live = snapshot.curves.get(snapshot.main_device), _live_bytes(context)
        if curve is not None and len(curve) and curve["last"][-1] < live[-1] - saves_bytes / 2:
            return None
        remade = context.per_step(context.table["bytes_allocated"][kept_bytes > 0].sum())
        if snapshot.unrecorded_steps and remade > LEAKED_STEPS * growth:
            raise NotCheckedError("a cache grows, and sampling does not see if it is freed")
        message += ", like a cache, which is still held at the end"
        fix = "Drop it when it is no longer needed, or limit its length."
    elif kept_bytes.any():
        message += ": tensors made here are kept"
    context.whole_bytes["memory-growth"] = peak_bytes
    return Finding(
        id="memory-growth", where=where, message=f"{message}.", fix=fix, saves_bytes=saves_bytes
    )


def unused_autograd(context: FindingContext) -> Finding | None:
    context.require("memory")
    if context.in_phase("backward").any():
        return None
    saved = context.held("activations")
    if not context.matters(saves_bytes=saved.sum()):
        return None
    if context.snapshot.total.steps < 2:
        raise NotCheckedError("backward may come after this one step")
    return Finding(
        id="unused-autograd",
        where=context.outermost(saved),
        message=f"Forward saves {size(saved.sum())} for a backward that never runs.",
        fix="Run it under torch.inference_mode() or torch.no_grad().",
        saves_bytes=int(saved.sum()),
    )
