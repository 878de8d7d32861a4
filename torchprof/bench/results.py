"""The outcomes of a grid, as a table and as a CSV file."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from rich.cells import cell_len

from torchprof.bench.case import BASELINE, Case, Outcome, Timing
from torchprof.data import units
from torchprof.views import flat, text


def _timed(outcomes: Sequence[Outcome]) -> Iterator[tuple[Outcome, Timing, float | None]]:
    """Each with its speedup over its baseline, which ran before it."""
    baselines: dict[Case, Timing | None] = {}
    for outcome in outcomes:
        if outcome.case.recipe == BASELINE:
            baselines[outcome.case] = outcome.timing
        if timing := outcome.timing:
            baseline = baselines.get(replace(outcome.case, recipe=BASELINE))
            yield outcome, timing, baseline.median_us / timing.median_us if baseline else None


def table(outcomes: Sequence[Outcome]) -> str:
    """As wide as it needs to be: a label that is cut could pass for another."""
    head = ["Name", "m x k x n", "recipe", "dtype", "device", "compile"]
    head += ["median", "p10", "p90", "speedup", "peak"]
    body = [
        [
            text.printable(outcome.case.name),
            outcome.case.shape_label,
            outcome.case.recipe,
            outcome.case.dtype,
            outcome.case.device,
            outcome.case.compile_mode or "eager",
            *map(units.duration, (timing.median_us, timing.p10_us, timing.p90_us)),
            units.UNKNOWN if speedup is None else f"{units.number(speedup)}x",
            units.size(outcome.peak_bytes),
        ]
        for outcome, timing, speedup in _timed(outcomes)
    ]
    width = sum(2 + max(map(cell_len, column)) for column in zip(head, *body, strict=True))
    return text.columns(head, body, width)


def write_csv(outcomes: Sequence[Outcome], path: Path) -> None:
    records = [
        {
            "name": outcome.case.name,
            "model_type": outcome.case.model_type,
            **dict(zip("mkn", outcome.case.shape, strict=True)),
            "recipe": outcome.case.recipe,
            "dtype": outcome.case.dtype,
            "device": outcome.case.device,
            "compile_mode": outcome.case.compile_mode or "eager",
            **asdict(timing),
            "speedup": speedup,
            "peak_bytes": outcome.peak_bytes,
            "profile_path": outcome.profile_path,
            "trace_path": outcome.trace_path,
            "memory_snapshot_path": outcome.memory_snapshot_path,
            "notes": "; ".join(outcome.notes),
            "error": outcome.error,
        }
        for outcome, timing, speedup in _timed(outcomes)
    ]
    flat.write_records(records[0].keys(), records, path)
