"""What a sampled run knows beside its windows: its own cost, and every step's wall time."""

import msgspec

from torchprof.data.table import Count, integer_fields

STEP_TIME = integer_fields(("index", "start", "end"))


class Sampling(msgspec.Struct, frozen=True):
    limit_pct: float
    wall_ns: Count  # of the whole run
    windows: Count
    costs_ns: dict[str, Count]  # by cause
