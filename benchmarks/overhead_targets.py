"""Judges the figures of benchmarks.overhead. They come as load -> tool and detail -> figures."""

import math
import statistics
from collections.abc import Iterable, Iterator
from typing import Any

from benchmarks import loads
from benchmarks.targets import Target
from benchmarks.turns import SECOND_CONTROL

Figures = dict[str, dict[str, dict[str, Any]]]

EAGER = [load.__name__ for load in loads.EAGER_GPU_LOADS]
GRAPH = loads.graph_replay.__name__
CPU = [load.__name__ for load in loads.CPU_LOADS]
# The most that torchprof may add, as a share of what the peer adds: detail, peer, loads, share.
SHARES = [
    ("full", "torch.profiler", EAGER, 0.25),
    ("full", "proton", EAGER, 1),
    ("cuda", "proton", EAGER, 1),
    ("cuda", "torch.profiler", EAGER, 0.4),
    ("full", "torch.profiler", ["tiny_adds"], 0.35),
    ("full", "torch.profiler", ["mlp_training"], 0.25),
    ("full", "torch.profiler", ["tiny_linears"], 1),
    *(("stacks", "torch.profiler", [load], 0.5) for load in CPU),
]


def _ratio(figures: Figures, load: str, name: str) -> float | None:
    """A tool that saw none of the work was not recording, and its time says nothing."""
    cell = figures[load].get(name, {})
    counts = cell.get("counts")
    return None if counts and not any(counts.values()) else cell.get("recording")


def added(figures: Figures, name: str, among: Iterable[str]) -> float | None:
    """The mean over those of the loads that were run."""
    ratios = [_ratio(figures, load, name) for load in among if load in figures]
    return statistics.mean(ratios) - 1 if ratios and None not in ratios else None


def _over(ours: float | None, theirs: float | None) -> float | None:
    return ours / theirs if ours is not None and theirs is not None and theirs > 0 else None


def _share(
    title: str, figures: Figures, names: tuple[str, str], run: list[str], most: float, base: int = 0
) -> Target:
    """The first's added time over the second's, or with a base of 1 its whole step time."""
    means = [added(figures, name, run) for name in names]
    if None in means or means[1] + base <= 0:
        return Target(title, None, most)
    ours, theirs = (mean + base for mean in means)
    our_noise, their_noise = (
        math.hypot(*(figures[load][name]["recording_noise"] for load in run)) / len(run)
        for name in names
    )
    noise = math.hypot(our_noise, their_noise * ours / theirs) / theirs
    return Target(title, ours / theirs, most, noise=noise)


def _after_stop(figures: Figures, name: str) -> Iterator[Target]:
    """The load slowed most. Noise is three standard errors, or the second control's miss."""
    found = []
    for load, cells in figures.items():
        if (ratio := cells.get(name, {}).get("after")) is not None:
            miss = abs(cells.get(SECOND_CONTROL, {}).get("after", 1) - 1)
            noise = max(0.005, 1.5 * cells[name]["after_noise"], miss)
            found.append(((ratio - 1) / noise, load, ratio, noise))
    if found:
        _, load, ratio, noise = max(found)
        yield Target(f"{name}: after stop, at worst ({load})", ratio, 1 + noise)


def _estimate(figures: Figures, name: str) -> Target:
    shares = {
        load: _over(cells[name].get("estimate_pct"), 100 * (cells[name].get("recording", 1) - 1))
        for load, cells in figures.items()
        if name in cells
    }
    known = {load: share for load, share in shares.items() if share is not None}
    title = f"{name}: overhead_pct over the measured"
    if not known:
        return Target(title, None, 2, 0.5)
    load = max(known, key=lambda load: max(known[load], 1 / max(known[load], 1e-9)))
    return Target(f"{title}, at worst ({load})", known[load], 2, 0.5)


def judge(figures: Figures, variant: str, detail: str, names: Iterable[str]) -> Iterator[Target]:
    """The targets of one torchprof whose loads and peers were among those asked for."""
    name, names = f"{variant} {detail}", set(names)
    for wanted, peer, among, most in SHARES:
        run = [load for load in among if load in figures]
        if wanted == detail and run and f"{peer} {detail}" in names:
            where = f"{len(run)} of {len(among)} eager loads" if among is EAGER else run[0]
            title = f"{name}: added, over {peer}'s ({where})"
            yield _share(title, figures, (name, f"{peer} {detail}"), run, most)
    if GRAPH in figures and name in figures[GRAPH] and f"floor {detail}" in names:
        title = f"{name}: step time, over the floor's ({GRAPH})"
        yield _share(title, figures, (name, f"floor {detail}"), [GRAPH], 1.05, base=1)
    yield from _after_stop(figures, name)
    yield _estimate(figures, name)
