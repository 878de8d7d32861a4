"""When the step time shifted, and what the GPU's sensors read."""

from torchprof.analysis import history, sensors, watched
from torchprof.analysis.history import Shift
from torchprof.analysis.report.model import Report
from torchprof.analysis.report.section import Section
from torchprof.analysis.step_kinds import kind_totals
from torchprof.data.units import count, duration, metric, percent


def _age(time_us: float) -> str:
    minutes = round(time_us / 60e6)
    if minutes < 2:
        return duration(time_us)
    return f"{minutes} min" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def _sentence(shift: Shift) -> str:
    rose = shift.after_us > shift.before_us
    names = {"other": "the time outside the model"}
    causes = [
        f"{names.get(name, name)} {'grew' if rose else 'shrank'} by {duration(abs(change))}"
        for name, change in shift.changes_us.items()
    ]
    if shift.clock_mhz:
        before, after = (count(round(clock)) for clock in shift.clock_mhz)
        causes.insert(0, f"throttling took the GPU's clock from {before} to {after} MHz")
    return (
        f"Around step {shift.index:,}, {_age(shift.time_us)} in, the step time "
        f"{'rose' if rose else 'fell'} from {duration(shift.before_us)} to "
        f"{duration(shift.after_us)}{': ' * bool(causes)}{'; '.join(causes)}."
    )


def shifts(report: Report) -> Section:
    found = history.shifts(report.snapshot)
    return Section([*map(_sentence, found)], {"shifts": found})


def card(report: Report) -> Section:
    snapshot, step_j = report.snapshot, None
    found = sensors.during_steps(snapshot)
    # A kind's own time has the GPU work that its calls left behind, and overlapping steps share it.
    if found.power_w and (totals := kind_totals(snapshot).get(watched.only_kind(snapshot) or "")):
        step_j = found.power_w * totals.own_ns / totals.steps / 1e9
    pieces = []
    if found.power_w:
        pieces.append(
            metric(found.power_w, "W") + (f" ({metric(step_j, 'J')} a step)" if step_j else "")
        )
    if found.busy_pct is not None:
        pieces.append(f"busy {percent(found.busy_pct)} of the time")
    if found.throttled_pct is not None:
        pieces.append(
            f"throttled for {percent(found.throttled_pct)}"
            if found.throttled_pct
            else "never throttled"
        )
    if not pieces:
        return Section([], {"sensors": None})
    figures = vars(found) | {"energy_per_step_j": step_j}
    return Section(
        [f"The GPU's sensors read: {', '.join(pieces)}."], {"sensors": figures}, "Sensors"
    )
