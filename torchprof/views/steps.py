"""The report's lines on slow steps, and on sampling."""

from collections.abc import Iterator

from torchprof.analysis.slow_steps import Growth, SlowStep, slow_steps, unrecorded_percentiles_us
from torchprof.analysis.summary import sampling_overhead_pct
from torchprof.data import units
from torchprof.data.snapshot import Snapshot
from torchprof.views import text

NOTABLE_SHARE = 0.25  # of a step's extra time


def _growth(growth: Growth) -> str:
    names = ", ".join(name for name in (growth.module, growth.op) if name)
    phase = f"the phase {growth.phase}" if growth.phase else ""
    where = f"{names} ({growth.phase})" if names and growth.phase not in (None, "other") else names
    on_gpu = (growth.extra_gpu_time_us or 0) > growth.extra_cpu_time_us
    more_calls = round(growth.extra_calls or 0)
    return (
        f"{units.duration(growth.extra_time_us)} more {'GPU time ' * on_gpu}in {where or phase}"
        + (f", over {text.plural(more_calls, 'more call')}" if more_calls > 0 else "")
    )


def _causes(step: SlowStep) -> Iterator[str]:
    """The pauses if they tell the story, or else the narrowest places that do."""
    extra_us = step.wall_time_us - step.usual_time_us
    least_us = NOTABLE_SHARE * extra_us
    pauses = {"compiling": step.compile_time_us or 0, "collecting garbage": step.gc_time_us or 0}
    yield from (f"{units.duration(us)} {name}" for name, us in pauses.items() if us >= least_us)
    if sum(pauses.values()) > extra_us - least_us:
        return
    for growths in (step.places, step.modules, step.phases):
        if notable := [g for g in growths if g.extra_time_us >= least_us and g.phase != "compile"]:
            yield from map(_growth, notable[:2])
            break
    if (step.outside_time_us or 0) >= least_us:
        yield f"{units.duration(step.outside_time_us)} more outside modules and operators"


def _sentence(step: SlowStep) -> str:
    times = f"{units.duration(step.wall_time_us)}, against {units.duration(step.usual_time_us)}"
    causes = "; ".join(_causes(step)) or "no one place stands out"
    cause = causes if step.recorded else "it fell between windows"
    return text.printable(f"Step {step.index:,} took {times} as a rule: {cause}.")


def sentences(snapshot: Snapshot, most: int) -> list[str]:
    """Empty if no step stands out."""
    steps = slow_steps(snapshot)
    shown = steps[:most]
    explained = next((step for step in steps if step.recorded), None)
    if explained and not any(step.recorded for step in shown):
        shown[-1] = explained
    return [_sentence(step) for step in shown]


def sampling_sentences(snapshot: Snapshot) -> list[str]:
    """Empty unless the run was sampled."""
    account, share = snapshot.sampling, sampling_overhead_pct(snapshot)
    if account is None or share is None:
        return []
    found = [
        f"Sampling took {share:.2f}% of {units.duration(account.wall_ns / 1e3)}; "
        f"the limit is {account.limit_pct:g}%."
    ]
    if percentiles := unrecorded_percentiles_us(snapshot):
        low, median, high = map(units.duration, percentiles)
        found.append(f"Between windows a step takes {median} (p10 {low}, p90 {high}).")
    return found
