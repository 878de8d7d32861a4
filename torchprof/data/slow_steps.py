"""The slowest recorded steps, each with where its time went."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from torchprof.data import table as tables
from torchprof.data.table import Integers, Table

SLOW_STEP = 1.5  # times the usual step
MAX_SLOW_STEPS = 16
SHARE_KEYS = ("phase", "module", "op")  # the last two are strings
SHARE = tables.integer_fields((*SHARE_KEYS, "calls", "cpu_ns", "gpu_ns"))


@dataclass(frozen=True)
class SlowStep:
    index: int
    wall_ns: int
    gc_ns: int
    compile_ns: int
    steps: int  # that the shares cover: this one and, if steps are very short, a few before it
    shares: NDArray[np.void]

    def renamed(self, new_ids: Integers) -> "SlowStep":
        shares = self.shares.copy()
        for column in ("module", "op"):
            shares[column] = new_ids[shares[column]]
        return replace(self, shares=shares)


def shares_of(table: Table) -> NDArray[np.void]:
    groups = tables.group(table, SHARE_KEYS, tables.ANY_DEVICE)
    shares = np.empty(len(groups), SHARE)
    for key in SHARE_KEYS:
        shares[key] = np.maximum(groups["keys"][key], 0)
    shares["calls"] = groups["calls"]
    for column in ("cpu_ns", "gpu_ns"):
        shares[column] = groups["self"][column]
    return shares[(shares["cpu_ns"] > 0) | (shares["gpu_ns"] > 0)]


def slowest(steps: Iterable[SlowStep]) -> tuple[SlowStep, ...]:
    return tuple(sorted(steps, key=lambda step: -step.wall_ns)[:MAX_SLOW_STEPS])
