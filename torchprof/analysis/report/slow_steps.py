"""The steps that stand out, each with its causes."""

import re
from collections.abc import Iterator

from torchprof.analysis.report.model import Report
from torchprof.analysis.report.python import STATE_WORDS
from torchprof.analysis.report.section import Section, place_text
from torchprof.analysis.slow_causes import Cause, checkpoints
from torchprof.analysis.slow_steps import MOST_STEPS, Growth, SlowStep
from torchprof.data.units import duration, plural

SLOW_STEP_LINES = 2
MOST_LINES, STALL = 5, 5  # steps of this many times the median get lines beyond those


def _growth(growth: Growth) -> tuple[float, str]:
    on_gpu = (growth.extra_gpu_time_us or 0) > growth.extra_cpu_time_us
    where = f"the phase {growth.phase}"
    if growth.module or growth.op:
        where = place_text(growth.module, growth.op, growth.phase)
    more_calls = round(growth.extra_calls or 0)
    calls = f", over {plural(more_calls, 'more call')}" if more_calls > 0 else ""
    return growth.extra_time_us, f"more {'GPU time ' * on_gpu}in {where}{calls}"


def _cause(step: SlowStep, cause: Cause) -> tuple[float, str]:
    file = re.sub(r"^.*/(?!__init__)", "", cause.where or "")
    place = f"{step.function} ({file})"
    outside = (step.outside_time_us or 0) >= cause.extra_time_us / 2
    more = "more outside modules and operators," if outside else "more"
    loading_us = sum(growth.extra_time_us for growth in step.phases if growth.phase == "data")
    more = "more loading data," if loading_us >= cause.extra_time_us / 2 else more
    texts = {
        "checkpoint": "saving a checkpoint",
        "gpu": "waiting for the GPU" + f" in {place}" * bool(cause.where),
        "throttling": "lost to the GPU's throttling",
        "function": f"{more} in {place}, {STATE_WORDS.get(cause.state or '')}",
    }
    return cause.extra_time_us, texts[cause.kind]


def causes(step: SlowStep, least_share: float, most_places: int) -> Iterator[tuple[float, str]]:
    """Microseconds, and what took them, for all that explains this share of the extra time.
    Pauses come first. If they leave enough unexplained, the most specific places follow."""
    extra_us = step.wall_time_us - step.usual_time_us
    least_us = least_share * extra_us
    pauses = {"compiling": step.compile_time_us or 0, "collecting garbage": step.gc_time_us or 0}
    yield from ((time, name) for name, time in pauses.items() if time >= least_us)
    if sum(pauses.values()) > extra_us - least_us:
        return
    watched = [cause for cause in step.causes if cause.extra_time_us >= least_us]
    if step.recorded:  # its places say more than these do
        watched = [cause for cause in watched if cause.kind != "gpu" and cause.state != "operator"]
    yield from (_cause(step, cause) for cause in watched)
    explained = (
        not step.recorded
        and sum(cause.extra_time_us for cause in watched if cause.state != "operator")
        > extra_us / 2
    )
    for growths in () if explained else (step.places, step.modules, step.phases):
        if notable := [g for g in growths if g.extra_time_us >= least_us and g.phase != "compile"]:
            yield from map(_growth, notable[:most_places])
            break
    if step.outside_time_us and step.outside_time_us >= least_us and not watched:
        yield step.outside_time_us, "more outside modules and operators"


def _sentence(step: SlowStep) -> str:
    found = "; ".join(f"{duration(time)} {cause}" for time, cause in causes(step, 0.25, 2))
    only_timed = step.gc_time_us is None
    cause = found or ("it fell between windows" if only_timed else "no single cause stands out")
    times = f"{duration(step.wall_time_us)}, against a median of {duration(step.usual_time_us)}"
    return f"Step {step.index:,} took {times}: {cause}."


def slowest(report: Report) -> Section:
    stalls = sum(step.wall_time_us >= STALL * step.usual_time_us for step in report.slow_steps)
    shown = report.slow_steps[: report.top or min(max(stalls, SLOW_STEP_LINES), MOST_LINES)]
    # Only a recorded step has modules and operators, so at least one is shown.
    explained = next((step for step in report.slow_steps if step.recorded), None)
    if explained and not any(step.recorded for step in shown):
        only_timed = shown[-1].gc_time_us is None
        shown[len(shown) - only_timed :] = [explained]
    sentences, saves = [_sentence(step) for step in shown], checkpoints(report.run)
    if saves:
        kind = f"{saves[0].step_kind} " * report.has_other_kinds
        which = (
            "Saving a checkpoint"
            if len(saves) == 1
            else f"The slowest of {len(saves):,} checkpoints"
        )
        sentences.append(
            f"{which} held the loop up for {duration(saves[0].time_us)}, "
            f"before {kind}step {saves[0].before_step:,}."
        )
    return Section(sentences, {"checkpoints": saves[:MOST_STEPS]})
