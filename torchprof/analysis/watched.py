"""One kind's steps as the light level saw them, recorded or not."""

import numpy as np

from torchprof.data.columns import Rows
from torchprof.data.light import PERIODS, WATCHED_STEPS
from torchprof.data.run_steps import NO_STEPS, TRAIN
from torchprof.data.slow_steps import SLOW_STEP
from torchprof.data.snapshot import Snapshot
from torchprof.data.steps import lengths_ns

EARLY_STEPS = 64  # among which a warm-up ends


def kinds_of(snapshot: Snapshot) -> list[str]:
    """A snapshot of one kind still has the whole run's light level, so its totals say which."""
    return [*snapshot.run_steps.kinds] if snapshot.run_steps else []


def is_whole_run(snapshot: Snapshot) -> bool:
    """Rather than some kinds of its steps, or those after the warm-up."""
    run = snapshot.run_steps
    has_other_time = not run or run.wall_ns > sum(kind.own_ns for kind in run.kinds.values())
    return has_other_time and not snapshot.warmup_steps


def only_kind(snapshot: Snapshot) -> str | None:
    """None if it has no steps, or several kinds. If none was recorded, it is the main one."""
    kinds = kinds_of(snapshot)
    if snapshot.run_steps and snapshot.only_timed:
        totals = snapshot.run_steps.kinds
        kinds = sorted(kinds, key=lambda name: (name != TRAIN, -totals[name].steps_ns))[:1]
    has_steps = snapshot.total.steps or snapshot.unrecorded_steps
    return kinds[0] if len(kinds) == 1 and has_steps and kinds[0] not in NO_STEPS else None


def of_kind(snapshot: Snapshot, rows: Rows, name: str | None) -> Rows:
    ids = [id_ for id_ in np.unique(rows["kind"]).tolist() if snapshot.strings[id_] == name]
    return rows[np.isin(rows["kind"], ids)]


def _warmup_steps(steps: Rows) -> int:
    """The first step, the slow ones right after it, and all up to the last early one that compiles.
    It is never over half of them."""
    lengths, early = lengths_ns(steps), min(len(steps) // 2, EARLY_STEPS)
    if not early:
        return 0
    compiling = np.flatnonzero(steps["compile_ns"][:early])
    count = int(compiling[-1]) + 1 if len(compiling) else 1
    while count < early and lengths[count] > SLOW_STEP * np.median(lengths[len(lengths) // 2 :]):
        count += 1
    return count


def first_steady_index(snapshot: Snapshot) -> int:
    """Of the first step after the warm-up. Where every step is recorded, the snapshot has settled
    that. Otherwise the first recorded step may come long after it."""
    if not snapshot.light or not snapshot.unrecorded_steps:
        listed_all = 0 < len(snapshot.steps) == snapshot.total.steps
        if listed_all or not snapshot.warmup_steps:
            return int(snapshot.steps["index"].min()) if listed_all else 0
    light, kind = snapshot.light, only_kind(snapshot)
    steps = of_kind(snapshot, light.steps, kind) if light else WATCHED_STEPS.blank()
    periods = of_kind(snapshot, light.history, kind) if light else steps
    if not len(steps) or not len(periods):
        return 0
    if periods["steps"].sum() > len(steps):  # the first ones have left the list
        return int(periods["index"][0]) + EARLY_STEPS
    return int(steps["index"][_warmup_steps(steps)])


def steady_steps(snapshot: Snapshot) -> Rows:
    """After the warm-up. There are none unless the snapshot is of one kind."""
    if not snapshot.light:
        return WATCHED_STEPS.blank()
    steps = of_kind(snapshot, snapshot.light.steps, only_kind(snapshot))
    return steps[steps["index"] >= first_steady_index(snapshot)]


def steady_periods(snapshot: Snapshot) -> Rows:
    """The same for its history. A period that has any warm-up is left out whole."""
    if not snapshot.light:
        return PERIODS.blank()
    periods = of_kind(snapshot, snapshot.light.history, only_kind(snapshot))
    return periods[periods["index"] >= first_steady_index(snapshot)]


def mean_us(snapshot: Snapshot, column: str = "wall_ns") -> float | None:
    """Of a time in all steps after the warm-up. None if they were all recorded, or are unknown."""
    if not snapshot.unrecorded_steps or not len(periods := steady_periods(snapshot)):
        return None
    return float(periods[column].sum(dtype=float) / periods["steps"].sum(dtype=float)) / 1e3


def most_gpu_bytes(snapshot: Snapshot) -> int:
    """The most that was seen allocated at a step's end, if some steps were not recorded; else 0."""
    if not snapshot.light or not snapshot.unrecorded_steps:
        return 0
    tables = (snapshot.light.history, snapshot.light.steps)
    return max(int(table["allocated_bytes"].max(initial=0)) for table in tables)
