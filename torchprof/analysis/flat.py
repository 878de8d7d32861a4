"""A snapshot as one flat table, in which every figure is counted once."""

from typing import Any

from torchprof.analysis.rows import KEYS, rows
from torchprof.data.snapshot import Snapshot

FIGURES = (
    "cpu_time_us",
    "gpu_time_us",
    "flops",
    "bytes_moved",
    "bytes_allocated",
    "bytes_at_peak",
)
COLUMNS = (*KEYS, "calls", *FIGURES, "recorded_steps")


def flat_table(snapshot: Snapshot) -> list[dict[str, Any]]:
    """A row's calls are its kernel's, or else its operator's."""
    keys = [key for key in KEYS if key != "line" or snapshot.run.detail.stacks]
    op_keys = [key for key in keys if key not in ("kernel", "memory_kind")]
    op_calls = {
        tuple(getattr(row, key) for key in KEYS): row.calls for row in rows(snapshot, *op_keys)
    }
    table = []
    for row in rows(snapshot, *keys):
        names = {key: getattr(row, key) for key in KEYS}
        table.append(
            names
            | {"calls": op_calls.get(tuple(names.values()), 0) or row.calls}
            | {figure: getattr(row, figure) for figure in FIGURES}
            | {"recorded_steps": snapshot.total.steps}
        )
    return table
