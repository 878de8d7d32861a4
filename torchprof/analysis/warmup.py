"""Leaves out all but the program's steady work: the warm-up, and long work after the last step."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import msgspec
import numpy as np

from torchprof import _core
from torchprof.analysis import watched
from torchprof.analysis.step_kinds import (
    is_mostly_outside_steps,
    kind_totals,
    recorded_kinds,
    select_kind,
    without_gaps,
)
from torchprof.analysis.summary import percentiles_us
from torchprof.data.columns import LIMIT, Rows
from torchprof.data.run_steps import CHECKPOINT, OTHER, KindTotals, RunSteps
from torchprof.data.sections import Window
from torchprof.data.slow_steps import SLOW_STEP
from torchprof.data.snapshot import Part, Snapshot, trimmed
from torchprof.data.step_kinds import with_kinds
from torchprof.data.steps import lengths_ns
from torchprof.data.table import GPU_KINDS, PHASES, SUM_COLUMNS, only_peaks
from torchprof.data.units import duration, plural

LONG_TAIL = 0.05  # of the wall time, for the work after the last step to be left out
SHORTEST_TAIL_NS = 20_000_000


def _flops_per_step(parts: Sequence[Part]) -> float:
    return sum(part.flops for part in parts) / max(sum(part.steps for part in parts), 1)


def _is_slow(part: Part, later: Sequence[Part], usual_us: float) -> bool:
    """For its work: a program that sorts its inputs by length begins with its heaviest steps."""
    usual_flops = _flops_per_step(later)
    heavier = max(1, _flops_per_step([part]) / usual_flops) if usual_flops else 1
    return part.wall_ns > SLOW_STEP * heavier * 1e3 * usual_us * part.steps


def _warmup_parts(snapshot: Snapshot) -> int:
    """How many of the first parts are warm-up: the first step, the slow parts right after it, and
    all up to the last that compiles. It is never the last part, nor over half the steps."""
    percentiles = percentiles_us(snapshot.steps[len(snapshot.steps) // 2 :])
    if snapshot.run.warmed_up or snapshot.warmup_steps or percentiles is None:
        return 0
    chosen = steps_so_far = 0
    recorded = sum(part.steps for part in snapshot.parts)
    counts = accumulate(part.steps for part in snapshot.parts)
    later = [part for part, n in zip(snapshot.parts, counts, strict=True) if 2 * n > recorded]
    for count, part in enumerate(snapshot.parts[:-1], 1):
        steps_so_far += part.steps
        if 2 * steps_so_far > recorded:
            break
        compiles = (part.table["phase"] == PHASES.index("compile")).any()
        if (
            count == 1
            or compiles
            or (chosen == count - 1 and _is_slow(part, later, percentiles.p50_us))
        ):
            chosen = count
    return chosen


def _tail_ns(kind: Snapshot) -> int:
    """The time after the last step, less the time the GPU needed to finish the steps' work."""
    last, steps = kind.parts[-1], kind.steps
    if kind.sampling or not len(steps) or last.steps > len(steps):
        return 0
    own = steps[len(steps) - last.steps :]
    in_loop_ns = int(own["end"].max() - own["start"].min()) if len(own) else 0
    if in_loop_ns > last.wall_ns:  # the time between a schedule's cycles is not in the part
        in_loop_ns = int(lengths_ns(own).sum())
    gpu_ns = int(steps["gpu_ns"].sum()) // kind.processes
    return max(0, last.wall_ns - in_loop_ns - max(0, gpu_ns - int(lengths_ns(steps).sum())))


def _without_tail(snapshot: Snapshot, after_ns: int) -> Snapshot:
    """Leaves out long work after the last step, such as saving the model. That work is summed with
    the last part's steps, so they are left out too."""
    *parts, last = snapshot.parts
    count, recorded = len(snapshot.steps) - last.steps, sum(p.steps for p in snapshot.parts)
    long = after_ns > max(LONG_TAIL * sum(p.wall_ns for p in snapshot.parts), SHORTEST_TAIL_NS)
    if not long or count < 1 or 2 * last.steps > snapshot.warmup_steps + recorded:
        return snapshot
    if snapshot.processes > 1:  # then the last part has the ranks' peaks, whenever they came
        parts.append(Part(0, 0, only_peaks(last.table), last.memory, kind=last.kind, steps_ns=0))
    kept = snapshot.steps[:count]
    note = f"the {duration(after_ns / 1e3)} after the steps are left out"
    note += f", and so is the end of the loop ({plural(last.steps, 'step')})" * bool(last.steps)
    window = Window(range(-LIMIT, int(kept["index"][-1]) + 1), range(int(kept["end"][-1])))
    return replace(
        trimmed(snapshot, window), parts=tuple(parts), steps=kept, notes=(*snapshot.notes, note)
    )


def _without_leading_parts(snapshot: Snapshot) -> Snapshot:
    count = _warmup_parts(snapshot)
    if count == 0:
        return snapshot
    dropped = sum(part.steps for part in snapshot.parts[:count])
    left = sum(part.steps for part in snapshot.parts[count:])
    kept = snapshot.steps[-min(left, _core.MAX_STEPS) :]
    # The list of steps may have lost its oldest, and a schedule leaves gaps in it.
    first_kept = int(kept["index"].min()) - (left - len(kept))
    window = Window(range(first_kept, LIMIT), range(int(kept["start"].min()), LIMIT))
    return replace(
        trimmed(snapshot, window), parts=snapshot.parts[count:], steps=kept, warmup_steps=dropped
    )


def _without_early_work(snapshot: Snapshot) -> Snapshot:
    """Leaves out the GPU work of a loaded trace that was launched before the trace began. It is no
    step's, and has rows directly under the process."""
    tallies = dict(snapshot.tallies)
    count = tallies.pop("early_records", 0)
    if not count or count != tallies.pop("unmatched_records", 0) or not snapshot.total.steps:
        return snapshot
    parts, gpu_ns = [], 0
    for part in snapshot.parts:
        table = part.table.copy()
        early = np.isin(table["kind"], GPU_KINDS) & (table["parent"][table["parent"]] < 0)
        gpu_ns += int(table["gpu_ns"][early].sum())
        for column in SUM_COLUMNS:
            table[column][early] = np.minimum(table[column][early], 0)  # unknown stays unknown
        parts.append(replace(part, table=table))
    note = (
        f"{count:,} GPU records, of {duration(gpu_ns / 1e3)}, were launched before the trace began "
        "and are left out"
    )
    return replace(snapshot, parts=tuple(parts), tallies=tallies, notes=(*snapshot.notes, note))


def _totals_of_rest(kind: Snapshot, rest: Snapshot) -> RunSteps:
    """The tracker's totals, less the steps that were left out."""
    ((name, totals),) = kind_totals(kind).items()
    count = sum(p.steps for p in kind.parts) - sum(p.steps for p in rest.parts)
    gone = kind.steps[~np.isin(kind.steps["index"], rest.steps["index"])]
    if kind.sampling and kind.light and not count:  # its warm-up came before the first window
        gone = watched.of_kind(kind, kind.light.steps, name)
        gone = gone[gone["index"] < watched.first_steady_index(kind)][: totals.steps - 1]
        count = len(gone)
    # Those that have left the list count as mean steps.
    less = [sum_ * count // totals.steps for sum_ in msgspec.structs.astuple(totals)]
    if count and len(gone) == count:
        steps_ns = int(lengths_ns(gone).sum())
        paused_ns = int(gone["compile_ns"].sum() + np.maximum(gone["saving_ns"], 0).sum())
        own_share = min(totals.own_ns / max(totals.steps_ns - paused_ns, 1), 1)
        less[1:3] = steps_ns, round((steps_ns - paused_ns) * own_share)
        if "samples" in (gone.dtype.names or ()):
            less[3:] = (int(np.maximum(gone[c], 0).sum()) for c in ("samples", "tokens"))
    sums = zip(msgspec.structs.astuple(totals), less, strict=True)
    totals = KindTotals(*(max(0, whole - part) for whole, part in sums))
    return RunSteps({name: totals}, totals.own_ns)


def steady_kind(snapshot: Snapshot, name: str) -> Snapshot:
    """One kind of step, without its warm-up. Some of its steps always stay."""
    recorded = select_kind(_without_early_work(snapshot), name)
    kind = without_gaps(recorded)
    if snapshot.warmup_steps:
        return kind
    after_ns = _tail_ns(recorded) if snapshot.parts[-1].kind == name else 0
    if idle_ns := snapshot.run_steps and snapshot.run_steps.idle_ns:  # which no figure includes
        last = kind.parts[-1]
        after_ns = min(after_ns, max(after_ns - idle_ns, last.wall_ns - (last.steps_ns or 0)))
    rest = _without_tail(_without_leading_parts(kind), after_ns)
    if len(rest.steps) and rest.warmup_steps:
        times, gone = rest.step_times, np.setdiff1d(kind.steps["index"], rest.steps["index"])
        rest = replace(rest, step_times=times[~np.isin(times["index"], gone)])
    return replace(rest, run_steps=_totals_of_rest(kind, rest))


def _in_order(lists: list[Rows]) -> Rows:
    steps = np.concatenate(lists)
    return steps[np.argsort(steps["end"], kind="stable")]


def without_warmup(snapshot: Snapshot) -> Snapshot:
    """Each kind's own, the start-up, and a long tail after the steps."""
    snapshot = with_kinds(snapshot)
    names = recorded_kinds(snapshot)
    if not names or snapshot.warmup_steps or is_mostly_outside_steps(snapshot):
        return _without_early_work(snapshot)
    kinds = [steady_kind(snapshot, name) for name in names]
    between = [part for part in snapshot.parts if part.kind in (CHECKPOINT, OTHER)]
    unrecorded = [select_kind(snapshot, n) for n in kind_totals(snapshot) if n not in names]
    if len(kinds) == 1 and not between and not unrecorded:
        return kinds[0]
    run = RunSteps({})
    if saving := [part.wall_ns for part in between if part.kind == CHECKPOINT]:
        run = RunSteps({}, sum(saving), checkpoint_ns=sum(saving))
    for kind in (*kinds, *unrecorded):
        run = run.plus(kind.run_steps or RunSteps({}))
    steps = _in_order([kind.steps for kind in kinds])
    window = Window(range(-LIMIT, LIMIT), range(int(steps["start"].min(initial=LIMIT)), LIMIT))
    return replace(
        trimmed(snapshot, window),
        parts=(*between, *(part for kind in reversed(kinds) for part in kind.parts)),
        steps=steps,
        step_times=_in_order([kind.step_times for kind in (*kinds, *unrecorded)]),
        slow_steps=tuple(step for kind in kinds for step in kind.slow_steps),
        warmup_steps=sum(kind.warmup_steps for kind in kinds),
        run_steps=run,
        tallies=kinds[0].tallies,
        notes=tuple(dict.fromkeys(note for kind in kinds for note in kind.notes)),
    )
