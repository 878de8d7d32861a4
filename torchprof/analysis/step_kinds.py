"""A snapshot's kinds of step, each as a snapshot of its own."""

from dataclasses import replace

from torchprof.data.columns import Rows
from torchprof.data.communication import Communication
from torchprof.data.run_steps import NO_STEPS, TRAIN, KindTotals, RunSteps
from torchprof.data.snapshot import Part, Snapshot, empty, join
from torchprof.data.step_kinds import steps_of_kind
from torchprof.data.steps import covered_ns, lengths_ns

FEW_STEPS = 2


def kind_totals(snapshot: Snapshot) -> dict[str, KindTotals]:
    """Of the kinds that have steps, most time first."""
    kinds = snapshot.run_steps.kinds if snapshot.run_steps else {}
    # Steps' lengths have the compiles in them, but a kind's own time lacks what overlapped.
    by_own_time = bool(snapshot.run_steps and snapshot.run_steps.compile_ns)
    ordered = sorted(kinds.items(), key=lambda k: -(k[1].own_ns if by_own_time else k[1].steps_ns))
    return {name: totals for name, totals in ordered if totals.steps}


def first_call_gpu_ns(snapshot: Snapshot, name: str) -> int:
    """The GPU time of a kind whose one step was the run's first on a GPU, and so mostly loaded
    kernels and libraries. It is 0 for any other kind."""
    is_cold = not snapshot.run.warmed_up and "torchprof" in snapshot.run.versions
    if not is_cold or kind_totals(snapshot).get(name, KindTotals()).steps != 1:
        return 0
    steps = steps_of_kind(snapshot, snapshot.steps, name)
    return int(steps["gpu_ns"][steps["index"] == 0].sum())


def recorded_kinds(snapshot: Snapshot) -> list[str]:
    """The main kind comes first: training, or else the one that took the most time, of which a
    first call has only that on the GPU. Under sampling a kind may have had no window, and is then
    not among these."""
    recorded, totals = {part.kind for part in snapshot.parts if part.steps}, kind_totals(snapshot)
    names = [name for name in totals if name in recorded]
    if len(names) > 1 and 0 < first_call_gpu_ns(snapshot, names[0]) < totals[names[1]].own_ns:
        names[:2] = names[1], names[0]
    return sorted(names, key=lambda name: name != TRAIN)


def work_ns(part: Part, processes: int = 1) -> int:
    """The time in its calls, or in its GPU work if that is longer, for each process."""
    return max(int(part.table[column].sum()) for column in ("cpu_ns", "busy_ns")) // processes


def is_mostly_outside_steps(snapshot: Snapshot) -> bool:
    """Whether the program calls a model once or twice, and does most of its work elsewhere."""
    kinds = kind_totals(snapshot)
    if TRAIN in kinds or not 0 < sum(kind.steps for kind in kinds.values()) <= FEW_STEPS:
        return False
    in_steps_ns = sum(kind.steps_ns for kind in kinds.values())
    return work_ns(snapshot.total, snapshot.processes) > 2 * in_steps_ns


def select_kind(snapshot: Snapshot, name: str) -> Snapshot:
    """Its parts still have the time between its steps. The timeline stays whole."""
    parts: tuple[Part, ...] = tuple(part for part in snapshot.parts if part.kind == name)
    totals = kind_totals(snapshot).get(name, KindTotals())
    unrecorded = totals.steps - sum(part.steps for part in parts)
    # Ranks are matched by their training steps, if they have any.
    has_collectives = name == TRAIN or TRAIN not in kind_totals(snapshot)
    return replace(
        snapshot,
        communication=snapshot.communication if has_collectives else Communication(),
        parts=parts or (replace(empty(snapshot.run).parts[0], kind=name),),
        steps=steps_of_kind(snapshot, snapshot.steps, name),
        step_times=steps_of_kind(snapshot, snapshot.step_times, name),
        slow_steps=tuple(step for step in snapshot.slow_steps if step.kind == name),
        slow_requests=tuple(one for one in snapshot.slow_requests if one.kind == name),
        unrecorded_steps=max(0, unrecorded) if snapshot.unrecorded_steps else 0,
        run_steps=RunSteps({name: totals}, totals.own_ns) if totals.steps else None,
    )


def _without_gaps(part: Part, own: Rows, processes: int) -> Part:
    """`own` is its steps, or the newest of them."""
    steps_ns = wall_ns = part.steps_ns or 0
    if len(own) and (listed_ns := int(lengths_ns(own).sum())):
        if len(own) == part.steps or own["gpu_ns"].any():  # the list has the waits for the GPU
            steps_ns = listed_ns * part.steps // len(own)
        wall_ns = steps_ns * covered_ns(own) // listed_ns
    # Operators that ran between the steps are in the part, so their time stays.
    wall_ns = max(wall_ns, min(part.wall_ns, work_ns(part, processes)))
    return replace(part, wall_ns=wall_ns, steps_ns=steps_ns)


def without_gaps(kind: Snapshot) -> Snapshot:
    """Makes one kind's wall time that in which any of its steps ran. Training has no gaps, but
    for those of processes that wait for their next task."""
    if any(part.steps and not part.wall_ns for part in kind.parts[1:]):
        # These are other threads' last steps. With many threads, their work is in other parts.
        kind = replace(kind, parts=(kind.parts[0], join(kind.parts[1:])))
    gapless = NO_STEPS if len(kind.members) > 1 and kind.processes == 1 else (TRAIN, *NO_STEPS)
    parts, end = [], len(kind.steps)
    for part in reversed(kind.parts):
        start = max(0, end - part.steps)
        whole = part.kind in gapless or part.steps_ns is None
        parts.append(part if whole else _without_gaps(part, kind.steps[start:end], kind.processes))
        end = start
    return replace(kind, parts=tuple(reversed(parts)))


def of_kind(snapshot: Snapshot, name: str) -> Snapshot:
    """Also of the work in no step: startup, checkpoint or other."""
    known = [*kind_totals(snapshot), *(p.kind for p in snapshot.parts if p.kind in NO_STEPS)]
    if name not in known:
        has = ", ".join(map(repr, dict.fromkeys(known))) or "none"
        raise ValueError(f"no steps are of the kind {name!r}; this profile has {has}")
    return without_gaps(select_kind(snapshot, name))


def counted_steps(snapshot: Snapshot) -> Snapshot:
    """The steps that `summary.steps` counts: where a run trains, only those."""
    kinds = {part.kind for part in snapshot.parts if part.steps}
    kinds |= set(kind_totals(snapshot)) if snapshot.unrecorded_steps else set()
    has_training = TRAIN in kinds and any(part.kind == TRAIN for part in snapshot.parts)
    return select_kind(snapshot, TRAIN) if has_training and len(kinds) > 1 else snapshot


def every_step(snapshot: Snapshot) -> Rows:
    """With sampling, also the steps between its windows."""
    return snapshot.step_times if len(snapshot.step_times) else snapshot.steps
