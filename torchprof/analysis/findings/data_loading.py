"""The check on how long a step waits for its DataLoader, and what would shorten that."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from torchprof.analysis import watched
from torchprof.analysis.findings.context import Amounts, FindingContext, Mask
from torchprof.analysis.findings.finding import Finding, NotCheckedError, Proposal
from torchprof.analysis.loader_time import LoaderTime, loader_time
from torchprof.data.loaders import LoaderRange
from torchprof.data.table import PHASES, Kind
from torchprof.data.units import duration, percent, plural

HANDOVER_US = 1000  # about what it costs to get a batch from a worker process
INDEXING_US = 20  # a loader that takes no longer for each tensor that it indexes does little else
SLICING_SHARE = 0.1  # of that time, for taking a whole batch at once
UNFAIR_SAMPLE = 2  # the recorded steps waited this many times more, or less, than all of them
MOST_WORKERS = 8  # to suggest, where the number of cores is unknown


class _Wait(NamedTuple):
    times: Amounts  # of the recorded ranges in which it lies
    time_us: float  # in a mean step
    step_us: float  # that step
    at_start: bool  # of an epoch
    is_recorded: bool = True  # or else its times are those of all steps
    is_unseen: bool = False  # most of it fell between the windows


def _waits_for_data(context: FindingContext) -> Mask:
    """The outermost ranges, on threads that run the model: another's wait holds nobody up."""
    loading = context.in_phase("data")
    threads = context.owners(context.table["kind"] == Kind.THREAD)
    workers = threads[(context.table["kind"] == Kind.MODULE) & ~loading]
    waits: Mask = loading & ~context.children(loading) & (context.table["kind"] == Kind.MARKER)
    return waits & np.isin(threads, workers) if len(workers) else waits


def _of_all_steps(context: FindingContext, recorded_us: float) -> float | None:
    """The mean wait, if a few windows met far more or fewer than their share of the long ones."""
    wait_us = watched.mean_us(context.snapshot, "data_ns")
    if wait_us is None or context.snapshot.processes > 1:
        return None
    return (
        None if recorded_us / UNFAIR_SAMPLE <= wait_us <= recorded_us * UNFAIR_SAMPLE else wait_us
    )


def _uncovered_us(context: FindingContext, wait: _Wait) -> float:
    """The part of a wait in which the GPU had no earlier work left to do."""
    wait_us = wait.time_us
    if not context.on_gpu:
        return wait_us
    if idle := context.idle:
        seen_us = 0.0
        for segment, _ in idle.segments:
            loading = segment.events["phase"] == PHASES.index("data")
            outermost = loading & ~np.append(loading, False)[segment.callers]
            waits = segment.events[
                outermost & segment.inside & (segment.events["kind"] == Kind.MARKER)
            ]
            seen_us += float((waits["end"] - waits["start"]).sum()) / (1e3 * idle.steps)
        if seen_us > wait_us / 2:  # else the timeline's few steps missed the long waits
            return wait_us * min(1, idle.by_cause_us.get("data loading", 0) / seen_us)
    return min(wait_us, max(0, wait.step_us - context.busy_us))


def _only_indexes(context: FindingContext, waits: Mask, wait_ns: float) -> bool:
    """Whether the samples are rows of tensors in memory, whatever the dataset's class."""
    selects = context.below(waits) & context.named("^aten::select$", Kind.OP)
    return wait_ns < 1e3 * INDEXING_US * int(context.table["calls"][selects].sum())


def _culprit(sampled: LoaderTime) -> str:
    inside = f", most of it inside {sampled.inside}" * bool(sampled.inside)
    asleep = f" Loading sleeps for {percent(100 * sampled.sleeping_share)} of its time."
    return (
        f" {percent(100 * sampled.share)} of loading is in {sampled.function} ({sampled.where})"
        f"{inside}.{asleep * (sampled.sleeping_share > 0.25)}"
    )


def _room_for_workers(cores: int, sampled: LoaderTime | None) -> int:
    """The loop keeps one core. Workers that sleep, as for storage, can share the others."""
    sleeping = sampled.sleeping_share if sampled else 0
    return int(max(cores - 1, sleeping / 2) / max(1 - sleeping, 1 / MOST_WORKERS))


def _workers_fix(
    context: FindingContext, workers: int | None, wait: _Wait, sampled: LoaderTime | None
) -> tuple[str, float | None]:
    """Enough workers to load a batch in the time that the rest of the step takes; and the share of
    the wait that they leave, if that is known."""
    if workers is None:
        fix = "Try more workers if cores are free, or make each sample cheaper to read and decode."
        return fix, None
    wait_us, step_us = wait.time_us, wait.step_us
    rest_us = max(step_us - wait_us, 1)
    needed = math.ceil((workers * step_us if workers else wait_us) / rest_us)
    cores = context.run.cpu_cores
    room = _room_for_workers(cores, sampled) if cores else max(MOST_WORKERS, 2 * workers)
    suggested = min(max(needed, 2), room)
    short = f" It would take {needed:,} to hide all of it." * bool(sampled and needed > suggested)
    if suggested <= workers and sampled and cores:
        return (
            f"It would take {needed:,} workers to hide it, and this process has "
            f"{plural(cores, 'core')}. Make {sampled.function} cheaper."
        ), None
    if suggested <= workers:
        return (
            f"With {cores} core{'s' * (cores > 1)} for this process, more workers help only if "
            "they wait for storage. Make each sample cheaper to read and decode."
        ), None
    fix = f"Try num_workers={suggested}" + " and persistent_workers=True" * (workers == 0)
    batch_us = (workers * step_us if workers else wait_us) / suggested
    left = min(max(batch_us - rest_us, HANDOVER_US) / wait_us, 1)
    return fix + ("." if cores else ", if that many cores are free.") + short, left


def _replayed(
    context: FindingContext, finding: Finding, waits: Mask, left: float
) -> Proposal | None:
    """None if the replay's typical steps lack the waits, as they do an epoch's first."""
    inside, replay = context.below(waits), context.true.replay
    change = context.change(np.where(inside, left, 1))
    if replay and change and replay.typical.all():
        seen_us = replay.per_step_us(replay.host_ns[change.host != 1].sum())
        if 2e3 * seen_us > context.per_step(context.table["cpu_ns"][inside].sum()):
            return Proposal(finding, change)
    return None


def _costliest_wait(context: FindingContext, waits: Mask) -> _Wait:
    times = context.totals(waits, context.table["cpu_ns"])
    starts = np.zeros(len(times), bool)
    for node in np.flatnonzero(waits).tolist():
        if loader := context.run.loaders.get(context.text("name", node)):
            starts[node] = loader.part != "next" and loader.num_workers > 0
    recorded_us = context.per_step(times.sum()) / 1e3
    all_us = _of_all_steps(context, recorded_us)
    is_unseen = all_us is not None and all_us > recorded_us
    at_start = times[starts].sum() > times[~starts].sum() and not is_unseen
    times[starts != at_start] = 0
    if all_us is None:
        return _Wait(times, context.per_step(times.sum()) / 1e3, context.step_us, at_start)
    step_us = watched.mean_us(context.snapshot) or context.step_us
    return _Wait(times, all_us, step_us, at_start, is_recorded=False, is_unseen=is_unseen)


def _fix(
    context: FindingContext, wait: _Wait, loader: LoaderRange | None, workers: int | None
) -> tuple[str, float | None] | None:
    """With the share of the wait that it leaves, if known. None if more workers are the fix."""
    ranges, restarts = wait.times > 0, loader and workers and not loader.persistent_workers
    batch_us = wait.time_us / context.per_step(max(int(context.table["calls"][ranges].sum()), 1))
    if wait.is_unseen and restarts:
        return (
            "The long waits are rare. If they begin epochs, try persistent_workers=True, and "
            "otherwise more workers."
        ), None
    if (loader and loader.dataset == "TensorDataset") or (
        not wait.is_unseen and _only_indexes(context, ranges, wait.times.sum())
    ):
        return (
            "The samples are already in memory, so workers would not help: slice whole batches "
            "out of the tensors, or give the dataset a __getitems__ that does."
        ), SLICING_SHARE
    if workers == 0 and batch_us < HANDOVER_US:
        fix = "Batches are too cheap for workers to pay: prepare them once, or use larger ones."
        return fix, None
    if wait.at_start and restarts:
        return "Try persistent_workers=True.", 0.0
    if wait.at_start:
        return "Make epochs longer, so that the workers start from nothing less often.", None
    return None


def data_loading(context: FindingContext) -> Proposal | None:
    waits = _waits_for_data(context)
    if not waits.any():
        raise NotCheckedError("no DataLoader ran")
    wait = _costliest_wait(context, waits)
    whole_us = context.true_step_us if wait.is_recorded else wait.step_us
    saves_us, node = _uncovered_us(context, wait), int(wait.times.argmax())
    if not context.matters(saves_us, step_us=whole_us):
        return None
    context.whole_us["data-loading"] = whole_us
    loader = context.run.loaders.get(context.text("name", node))
    workers = loader.num_workers if loader else None
    if loader is None and "SingleProcess" in context.text("name", node):
        workers = 0
    what = "the first batch of each epoch" if wait.at_start else "a batch"
    message = f"The loop waits {duration(wait.time_us)} {context.each_step} for {what}"
    message += f" of {loader.dataset}" if loader else ""
    message += "." if workers is None else f", with num_workers={workers}."
    is_of_batches = not (wait.at_start or (wait.is_unseen and workers))
    sampled = loader_time(context.snapshot, loader) if loader and is_of_batches else None
    message += _culprit(sampled) if sampled else ""
    fix, left = _fix(context, wait, loader, workers) or _workers_fix(
        context, workers, wait, sampled
    )
    where = context.text("line", node) or None
    finding = Finding(id="data-loading", where=where, message=message, fix=fix, saves_us=saves_us)
    if left is None:
        return Proposal(finding, None)
    replayed = _replayed(context, finding, wait.times > 0, left) if wait.is_recorded else None
    return replayed or Proposal(replace(finding, expected_us=saves_us * (1 - left)), None)
