"""Token-by-token generation, from a run's prefill and decode steps."""

import statistics
from dataclasses import dataclass

import numpy as np

from torchprof.analysis.step_kinds import every_step, select_kind
from torchprof.data.columns import known
from torchprof.data.run_steps import DECODE, INFERENCE, PREFILL
from torchprof.data.snapshot import Snapshot
from torchprof.data.step_kinds import is_of_kind, steps_of_kind
from torchprof.data.table import Kind

NOW_AND_THEN = 0.05, 0.9  # of the decode steps
FEWEST_TURNS = 5
FEWEST_IN_QUARTER = 4  # decode steps, for a median to mean anything


@dataclass(frozen=True)
class Pass:
    """One call of the model, and the sampling that goes with it."""

    tokens: int | None  # new tokens, in each sequence of the batch
    cache_length: int | None  # including the new tokens
    time_us: float


@dataclass(frozen=True)
class Generation:
    prefills: list[Pass]
    decodes: list[Pass]
    complete: bool  # False if earlier passes have been dropped

    @property
    def prefill_us(self) -> float | None:
        return statistics.median_low(p.time_us for p in self.prefills) if self.prefills else None

    @property
    def token_us(self) -> float:
        return statistics.median_low(p.time_us for p in self.decodes)

    @property
    def tokens_per_s(self) -> float | None:
        """Of each sequence."""
        return 1e6 / self.token_us if self.token_us else None

    @property
    def by_context(self) -> tuple[Pass, Pass] | None:
        """The medians of the quarters of the decode steps with the shortest and longest context."""
        passes = sorted((p.cache_length, p.time_us) for p in self.decodes if p.cache_length)
        quarter = len(passes) // 4
        if quarter < FEWEST_IN_QUARTER:
            return None
        short, long = (
            Pass(1, own[quarter // 2][0], statistics.median_low(time for _, time in own))
            for own in (passes[:quarter], passes[-quarter:])
        )
        return None if short.cache_length == long.cache_length else (short, long)


def _passes(snapshot: Snapshot, kind: str, slowdown: float) -> list[Pass]:
    steps = steps_of_kind(snapshot, every_step(snapshot), kind)
    recorded = np.isin(steps["index"], steps_of_kind(snapshot, snapshot.steps, kind)["index"])
    times_us = (steps["end"] - steps["start"]) / np.where(recorded, 1e3 * slowdown, 1e3)
    return [
        Pass(known(positions), known(context), time_us)
        for (positions, context), time_us in zip(
            steps[["positions", "context"]].tolist(), times_us.tolist(), strict=True
        )
    ]


def generation(
    snapshot: Snapshot, prefill_slowdown: float = 1, decode_slowdown: float = 1
) -> Generation | None:
    """None without decode steps. The times of recorded steps are divided by their slowdown."""
    if not snapshot.run_steps or not (totals := snapshot.run_steps.kinds.get(DECODE)):
        return None
    prefills = _passes(snapshot, PREFILL, prefill_slowdown)
    decodes = _passes(snapshot, DECODE, decode_slowdown)
    return Generation(prefills, decodes, len(decodes) >= totals.steps) if decodes else None


def has_second_model(snapshot: Snapshot) -> bool:
    """Whether one runs now and then amid decoding, in a step of its own or in a decode step."""
    steps, total = every_step(snapshot), select_kind(snapshot, DECODE).total
    others, decodes = (is_of_kind(snapshot, steps, kind) for kind in (INFERENCE, DECODE))
    table = total.table
    outermost = (table["kind"] == Kind.MODULE) & (table["kind"][table["parent"]] != Kind.MODULE)
    calls = np.bincount(table["name"][outermost], table["calls"][outermost])
    calls = calls[calls >= FEWEST_TURNS]  # the capture of a CUDA graph is a call or two
    shares = np.append(
        calls / max(total.steps, 1), (others[:-1] & decodes[1:]).sum() / decodes.sum()
    )
    return bool(((shares >= NOW_AND_THEN[0]) & (shares <= NOW_AND_THEN[1])).any())
