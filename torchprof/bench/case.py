"""One cell of the grid, and what came of running it."""

from dataclasses import dataclass
from typing import TypeAlias

Shape: TypeAlias = tuple[int, int, int]

BASELINE = "baseline"


class CaseError(Exception):
    """A case cannot run as it is labelled. The message says why."""


@dataclass(frozen=True)
class Case:
    name: str
    model_type: str
    shape: Shape
    recipe: str
    dtype: str
    device: str
    compile_mode: str | None  # None is eager
    profile: bool
    profile_memory: bool

    @property
    def shape_label(self) -> str:
        return "x".join(map(str, self.shape))

    def __str__(self) -> str:
        return f"{self.name} {self.shape_label} {self.recipe}"


@dataclass(frozen=True)
class Timing:
    """Of one call."""

    median_us: float
    p10_us: float
    p90_us: float
    calls: int


@dataclass(frozen=True)
class Outcome:
    """A case that fails while it is profiled has both a timing and an error."""

    case: Case
    timing: Timing | None = None
    peak_bytes: int | None = None
    profile_path: str | None = None
    trace_path: str | None = None
    memory_snapshot_path: str | None = None
    notes: tuple[str, ...] = ()
    error: str | None = None
