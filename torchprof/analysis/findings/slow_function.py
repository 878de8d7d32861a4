"""The check on whether one Python function holds the step up."""

import re
from dataclasses import replace

import numpy as np

from torchprof.analysis.findings.context import FindingContext
from torchprof.analysis.findings.finding import Finding, NotCheckedError, Proposal
from torchprof.analysis.functions import Owner
from torchprof.analysis.python_time import PythonTime, python_time
from torchprof.analysis.replay import UNEVEN_STEPS
from torchprof.analysis.summary import outside_calls_us
from torchprof.data.samples import STATES
from torchprof.data.table import Kind
from torchprof.data.units import duration

# Shares are estimates, and every loop has some Python.
SMALLEST_SHARE, SHORTEST_US, FEWEST_SAMPLES = 0.1, 500, 10
_FRAMEWORK = re.compile(r"/torch/|/torchprof/(api|cli|integrations|record)/")
_DOES = {
    "python": "runs Python",
    "native": "runs native code that is not torch's",
    "gil": "waits for the GIL",
    "sleeping": "sleeps or waits for I/O",
    "collecting": "collects garbage",
}
_FIXES = {
    "python": "Do less in it, do it less often, or move it to a DataLoader's workers.",
    "native": "Do less in it, do it less often, or run it beside the step on another thread.",
    "gil": "Move that thread's work to another process.",
    "sleeping": "Wait on another thread, or fetch what it waits for ahead of the step.",
    "collecting": "Collect less often, or call gc.freeze() once the program is set up.",
}


def _native_share(context: FindingContext, time: PythonTime) -> float:
    """Between windows, native code may be an operator. The recorded steps say how much is not."""
    if not context.snapshot.unrecorded_steps:
        return float(context.run.detail.ops)
    if context.on_gpu or not context.run.detail.ops:
        return 0
    rows = time.in_phases("other")
    native_ns = int(rows["ns"][rows["state"] == STATES.index("native")].sum())
    outside_ns = (
        time.total_ns * context.per_step(outside_calls_us(context.snapshot)) / context.step_us
    )
    return min(max(1 - (int(rows["ns"].sum()) - outside_ns) / max(native_ns, 1), 0), 1)


def _without(context: FindingContext, finding: Finding, time_us: float) -> Proposal:
    """The replay knows no functions, so the time comes off all that is outside calls. Its steps may
    lack a function that runs seldom."""
    if replay := context.true.replay:
        kinds = (Kind.PROCESS, Kind.REGION)
        outside = np.isin(replay.events["kind"], kinds)
        outside_us = replay.per_step_us(replay.host_ns[outside].sum())
        if replay.typical.all() and time_us < 1.25 * outside_us:
            host = np.where(outside, max(1 - time_us / outside_us, 0), 1)
            return Proposal(finding, replay.unchanged._replace(host=host))
    return Proposal(replace(finding, expected_us=finding.saves_us), None)


def slow_function(context: FindingContext) -> Proposal | None:
    if not context.snapshot.python:
        raise NotCheckedError("no Python samples")
    time = python_time(context.snapshot)
    if time is None:
        raise NotCheckedError("too short for Python samples")
    native_share, outside = _native_share(context, time), time.in_phases("other")

    def held_ns(owner: Owner) -> dict[str, float]:
        return {
            state: ns * (native_share if state == "native" else 1)
            for state, ns in owner.by_state.items()
        }

    owners = [
        *time.owners(outside[~time.stacks.synchronizes(outside)]),
        *time.helpers_of_the_model(),
    ]
    owners = [
        o for o in owners if o.samples >= FEWEST_SAMPLES and not _FRAMEWORK.search(o.code.file)
    ]
    if not owners or not context.snapshot.total.steps:
        return None
    owner = max(owners, key=lambda one: sum(held_ns(one).values()))
    by_state = held_ns(owner)
    share = sum(by_state.values()) / time.total_ns
    mean_us = time.step_us(context.step_us)
    time_us = share * mean_us
    # Stalls between the windows are in the samples, but in no recorded step.
    unseen_us = max(mean_us - context.step_us, 0)
    saves_us = min(time_us, context.idle_us + unseen_us) if context.on_gpu else time_us
    if saves_us < max(SMALLEST_SHARE * mean_us, SHORTEST_US):
        return None
    state = max(by_state, key=by_state.__getitem__)
    name = f"This line of {owner.code.name}" if owner.in_loop else owner.code.name
    on_average = " on average" * (mean_us > UNEVEN_STEPS * context.true.recorded_us)
    message = f"{name} takes {duration(time_us)} a step{on_average}, and mostly {_DOES[state]}"
    if state == "gil" and time.other_thread:
        message += f", which another thread holds in {time.other_thread.code.name}"
    finding = Finding(
        id="slow-function",
        where=owner.where,
        message=f"{message}.",
        fix=_FIXES[state],
        saves_us=saves_us,
    )
    if unseen_us > time_us / 2:
        context.whole_us[finding.id] = mean_us
        return Proposal(replace(finding, expected_us=saves_us), None)
    return _without(context, finding, time_us)
