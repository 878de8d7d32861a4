"""Reads the slow steps that a recording has kept."""

import numpy as np
from numpy.typing import NDArray

from torchprof import _core
from torchprof.data import table as tables
from torchprof.data.slow_steps import SLOW_STEP, SlowStep, shares_of, slowest
from torchprof.data.snapshot import Detail, fold


def read(
    recording: _core.Recording, steps: NDArray[np.void], first_index: int, detail: Detail
) -> tuple[SlowStep, ...]:
    """Only those that stand out among `steps`, so that an even run has nothing to read."""
    if not len(steps):
        return ()
    usual_ns = int(np.sort(steps["end"] - steps["start"])[(len(steps) - 1) // 2])
    found = []
    for index, wall, gc, compiling, covered, rows in recording.slow_steps(
        int(SLOW_STEP * usual_ns)
    ):
        table = tables.from_bytes(rows)
        shares = shares_of(table if detail.ops and detail.gpu else fold(table, detail))
        found.append(SlowStep(first_index + index, wall, gc, compiling, covered, shares))
    return slowest(found)
