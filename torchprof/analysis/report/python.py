"""Python's time outside the model and in loading data, by function and line."""

from dataclasses import dataclass

from torchprof.analysis.functions import Owner, waits_for_gpu
from torchprof.analysis.python_time import PythonTime
from torchprof.analysis.report.model import Report
from torchprof.analysis.report.section import Entries, Entry, Section
from torchprof.data.units import duration, percent

LINES, MOST_FUNCTIONS = 4, 50
SMALLEST_SHARE, FEWEST_SAMPLES = 0.03, 3  # for a line of the report
STATE_WORDS = {
    "python": "running",
    "native": "in native code",
    "gil": "waiting for the GIL",
    "sleeping": "sleeping",
    "collecting": "collecting garbage",
    "operator": "in operators",
}


@dataclass(frozen=True)
class FunctionTime:
    """With the libraries that it calls, but without operators. Times are per step."""

    name: str
    where: str  # its costliest line
    phase: str  # "outside", "data", or the model's phase that calls it
    time_us: float
    share_pct: float
    by_state_us: dict[str, float]
    by_line_us: dict[str, float]
    samples: int


def _function(owner: Owner, time: PythonTime, step_us: float) -> FunctionTime:
    scale, phase = step_us / time.total_ns, owner.by_phase.most_common(1)[0][0]
    return FunctionTime(
        owner.code.name,
        owner.where,
        "outside" if phase == "other" else phase,
        scale * owner.ns,
        100 * owner.ns / time.total_ns,
        {state: scale * ns for state, ns in owner.by_state.most_common()},
        {str(line): scale * ns for line, ns in owner.by_line.most_common(LINES)},
        owner.samples,
    )


def _doing(owner: Owner) -> str:
    if waits_for_gpu(owner.code):
        return "waiting for the GPU"
    return STATE_WORDS[owner.by_state.most_common(1)[0][0]]


def python(report: Report) -> Section:
    time = report.python_time
    if time is None:
        return Section([], {"python": None})
    owners = [owner for phase in ("other", "data") for owner in time.owners(time.in_phases(phase))]
    owners = sorted([*owners, *time.helpers_of_the_model()], key=lambda owner: -owner.ns)
    step_us = time.step_us(report.review.step_us)
    found = [_function(owner, time, step_us) for owner in owners[:MOST_FUNCTIONS]]
    least_pct = 0 if report.top else 100 * SMALLEST_SHARE
    entries = [
        Entry(
            f"{one.name} ({one.phase}, {_doing(owner)})",
            one.where,
            f"{duration(one.time_us)} {percent(one.share_pct):>4}",
        )
        for one, owner in zip(found[: report.top or LINES], owners, strict=False)
        if one.share_pct >= least_pct and one.samples >= FEWEST_SAMPLES
    ]
    per_step = ", per step" * bool(report.summary.steps)
    head = Entry(f"Python ({time.samples:,} samples{per_step})", "", "time share")
    figures = {"samples": time.samples, "functions": found}
    return Section([Entries([head, *entries])] if entries else [], {"python": figures})
