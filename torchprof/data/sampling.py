"""What a sampled run knows beside its windows: its own cost, and every step's wall time."""

from typing import Annotated

import msgspec

from torchprof.data.table import integer_fields

STEP_TIME = integer_fields(("index", "start", "end"))
_Count = Annotated[int, msgspec.Meta(ge=0)]


class Sampling(msgspec.Struct, frozen=True):
    limit_pct: float
    wall_ns: _Count  # of the whole run
    windows: _Count
    costs_ns: dict[str, _Count]  # by cause
