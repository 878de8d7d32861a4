"""Runs a grid, case by case, and reports on it."""

import contextlib
import itertools
import os
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from torchprof.bench import results
from torchprof.bench.case import Outcome
from torchprof.bench.document import ConfigError
from torchprof.bench.grid import Grid, load

CSV_NAME = "results.csv"
MAX_STEM_CHARACTERS = 120

Say = Callable[[str], None]


def _new_folder(output_dir: Path) -> Path:
    """One for each run, so that no earlier result is lost, or passes for one of this run."""
    started = time.strftime("%Y%m%d-%H%M%S")
    try:
        parent = Path(os.path.expanduser(output_dir))  # noqa: PTH111
        parent.mkdir(parents=True, exist_ok=True)
        for name in itertools.chain([started], (f"{started}-{n}" for n in itertools.count(2))):
            with contextlib.suppress(FileExistsError):
                (parent / name).mkdir()
                break
    except (OSError, ValueError) as error:
        raise ConfigError(f"its output_dir cannot be written: {error}") from None
    return parent / name


def _run_cases(
    grid: Grid, folder: Path, import_from: Sequence[Path], outcomes: list[Outcome], say: Say
) -> None:
    from torchprof.bench.isolation import run_apart  # a bad file need not wait for torch

    total = len(grid.cases)
    for number, case in enumerate(grid.cases, 1):
        say(f"[{number}/{total}] {case}")
        label = re.sub(r"[^A-Za-z0-9-]+", "_", str(case))[-MAX_STEM_CHARACTERS:]
        stem = folder.absolute() / f"{number:0{len(str(total))}}_{label}"
        outcomes.append(outcome := run_apart(case, stem, import_from))
        if outcome.error:
            say(f"  failed: {outcome.error}")
        if outcome.timing:  # each time, so that a killed run leaves what it had
            results.write_csv(outcomes, folder / CSV_NAME)


def _report(grid: Grid, folder: Path | None, outcomes: Sequence[Outcome], say: Say) -> None:
    timed = sum(outcome.timing is not None for outcome in outcomes)
    if timed:
        print(results.table(outcomes), flush=True)
    noted: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        for note in outcome.notes:
            noted.setdefault(note, []).append(outcome)
    for note, (first, *others) in noted.items():
        say(f"note: {first.case}{f' and {len(others)} more' if others else ''}: {note}")
    for failure in [*grid.refusals, *(f"{o.case}: {o.error}" for o in outcomes if o.error)]:
        say(f"failed: {failure}")
    if folder and (folder / CSV_NAME).exists():
        say(f"{timed} of {len(grid.cases)} cases were timed; see {folder / CSV_NAME}")
    elif not timed:
        say("no case gave a result, so there is no CSV file")


def run(path: Path, say: Say) -> bool:
    """Whether everything in the file ran. Raises ConfigError if the file is unusable."""
    grid = load(path)
    outcomes: list[Outcome] = []
    if not grid.cases:
        _report(grid, None, outcomes, say)
        return False
    folder = _new_folder(grid.output_dir)
    for refusal in grid.refusals:  # now too: the grid may take hours
        say(f"will not run: {refusal}")
    try:
        _run_cases(grid, folder, [path.absolute().parent, Path.cwd()], outcomes, say)
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()  # if it is empty
        _report(grid, folder, outcomes, say)
    return not grid.refusals and not any(outcome.error for outcome in outcomes)
