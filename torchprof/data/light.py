"""What the light level knows of all of a run's steps, recorded or not."""

from dataclasses import dataclass, replace
from typing import Annotated

from torchprof import _core
from torchprof.data.columns import Column, Is, Layout, Rows, require
from torchprof.data.sections import Section

TIMED_PHASES = ("data", "forward", "backward", "optimizer")

# The newest of each kind, and its slowest older ones.
WATCHED_STEPS = Layout(
    "a step",
    *map(Column, ("index", "start", "end")),
    Column("kind", Is.TEXT),
    Column("recording"),  # not 0 if the engine ran, whether or not that was kept
    *(Column(f"{phase}_ns", Is.OPTIONAL) for phase in TIMED_PHASES),
    *(Column(f"{pause}_ns") for pause in ("gc", "compile", "saving")),
    Column("saving_before_ns"),  # the gap before it, if a checkpoint was saved in that
    Column("gpu_span_ns", Is.OPTIONAL),
    Column("gpu_behind_ns", Is.OPTIONAL),  # the most that the GPU lagged the host by
    Column("resident_bytes", Is.OPTIONAL),
    Column("allocated_bytes", Is.OPTIONAL),  # by torch's allocator, on the step's GPU
    Column("captured", Is.OPTIONAL),  # 1 if `torchprof capture` ran during it
)
# csrc/core/history.h explains these.
PERIODS = Layout(
    "a period",
    *(Column(name, Is.TEXT if name == "kind" else Is.PLAIN) for name in _core.PERIOD_FIELDS),
)
# All but the time are sums since the first reading. Energy is that of all the GPUs in use, and the
# others are their means.
READINGS = Layout(
    "a reading of the GPU",
    *map(Column, ("time", "watched_ns")),
    *(Column(name, Is.OPTIONAL) for name in ("throttled_ns", "cycles", "energy_mj", "busy_ns")),
)


@dataclass(frozen=True)
class Light:
    process: int
    steps: Annotated[Rows, WATCHED_STEPS]
    history: Annotated[Rows, PERIODS]  # each kind's, oldest first
    readings: Annotated[Rows, READINGS]
    peak_resident_bytes: int  # 0 if unknown
    cost_ns: int  # the CPU time of its threads, and what it took of the program's


def with_capture(light: Light, start: int, end: int) -> Light:
    """Marks the steps that overlap a capture, which slows them."""
    steps = light.steps.copy()
    steps["captured"][(steps["end"] >= start) & (steps["start"] <= end)] = 1
    return replace(light, steps=steps)


def _check(light: Light) -> None:
    periods = light.history
    require((periods["steps"] > 0).all(), "a period has no steps")
    require((periods["longest_ns"] <= periods["wall_ns"]).all(), "a step outlasts its period")


# It covers the whole run so far, so the later one includes the earlier.
SECTION: Section[Light] = Section(add=lambda _, later: later, ranks="longest", check=_check)
