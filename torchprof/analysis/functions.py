"""Python's time by function and line, from the sampled stacks."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from torchprof.analysis import watched
from torchprof.data.cached import cached_property
from torchprof.data.columns import Rows
from torchprof.data.samples import PHASES, STATES, Code, Samples
from torchprof.data.snapshot import Snapshot

OPERATOR, OTHER_THREAD = STATES.index("operator"), STATES.index("other thread")
MODEL_PHASES = [PHASES.index(phase) for phase in ("forward", "backward", "optimizer")]
_LIBRARY = re.compile(
    r"/(site|dist)-packages/|/lib(64)?/python3|^<frozen |/bin/[^/.]*$"
    r"|/torchprof/(api|cli|integrations|record|__main__)\b"
    r"|/c[a-z2-7]{51}\.py$"  # what Inductor generates
)
_UNNAMED = re.compile(r"<(genexpr|lambda|\w+comp)>$")


@dataclass(frozen=True)
class Function:
    """Its time outside operators, which includes its waits. It is an estimate from samples."""

    name: str
    file: str
    line: int  # where it is defined
    process: int
    self_time_us: float
    total_time_us: float  # with the functions that it calls


@dataclass
class Owner:
    """The function that some samples are charged to, with their nanoseconds."""

    code: Code
    in_loop: bool  # it also calls the model, so each of its lines is an owner by itself
    ns: float = 0
    samples: int = 0
    by_line: Counter[int] = field(default_factory=Counter)
    by_state: Counter[str] = field(default_factory=Counter)
    by_phase: Counter[str] = field(default_factory=Counter)

    @property
    def where(self) -> str:
        return f"{self.code.file}:{self.by_line.most_common(1)[0][0]}"


def is_library(file: str) -> bool:
    return bool(_LIBRARY.search(file))


def waits_for_gpu(code: Code) -> bool:
    """One of torch's explicit waits, or profile_model's at the end of an iteration."""
    is_ours = code.name == "wait" and code.file.endswith("/torchprof/record/cuda.py")
    return is_ours or (code.name.endswith("synchronize") and "/torch/" in code.file)


class Stacks:
    """The tree of one process's frames."""

    def __init__(self, samples: Samples) -> None:
        self.samples, self.codes = samples, samples.functions
        self.parents, self.functions, self.lines = (
            samples.frames[column].tolist() for column in ("parent", "function", "line")
        )

    def path(self, frame: int) -> Iterator[int]:
        """The frame and its callers, innermost first."""
        while frame:
            yield frame
            frame = self.parents[frame]

    def code(self, frame: int) -> Code:
        return self.codes[int(self.functions[frame])]

    @cached_property
    def _loop(self) -> set[int]:
        """The functions that both call the model and run outside it."""
        sums = self.samples.sums
        in_model = np.isin(sums["phase"], MODEL_PHASES)
        inside, outside = (
            {
                self.functions[f]
                for leaf in set(sums["frame"][chosen].tolist())
                for f in self.path(leaf)
            }
            for chosen in (in_model, sums["phase"] == PHASES.index("other"))
        )
        return inside & outside

    def owner(self, frame: int) -> int:
        """The innermost function of the program's own. The loop's functions are on every stack, so
        where one of them calls a library, it is the innermost function of all."""
        path = [*self.path(frame)]
        named = [at for at in path if not _UNNAMED.search(self.code(at).name)] or path
        own = next((at for at in named if not is_library(self.code(at).file)), None)
        if own is None or self.functions[own] in self._loop or self.code(own).name == "<module>":
            return named[0]
        return own

    def synchronizes(self, rows: Rows) -> NDArray[np.bool_]:
        """Which samples are in an explicit wait for the GPU."""
        frames = np.unique(rows["frame"][rows["frame"] > 0]).tolist()
        waits = [frame for frame in frames if waits_for_gpu(self.code(frame))]
        return np.isin(rows["frame"], waits)

    def owners(self, rows: Rows) -> dict[Code, Owner]:
        found: dict[Code, Owner] = {}
        owner_of = {frame: self.owner(frame) for frame in set(rows["frame"].tolist()) if frame}
        for frame, phase, state, ns, count in rows[
            ["frame", "phase", "state", "ns", "samples"]
        ].tolist():
            if at := owner_of.get(frame):
                code = self.code(at)
                in_loop = self.functions[at] in self._loop or code.name == "<module>"
                code = Code(code.name, code.file, self.lines[at]) if in_loop else code
                owner = found.get(code) or found.setdefault(code, Owner(code, in_loop))
                owner.ns += ns
                owner.samples += count
                owner.by_line[self.lines[at]] += ns
                owner.by_state[STATES[state]] += ns
                owner.by_phase[PHASES[phase]] += ns
        return found


def main_process(snapshot: Snapshot) -> Samples | None:
    """The one whose steps the light level has."""
    process = snapshot.light.process if snapshot.light else None
    return next((one for one in snapshot.python if one.process == process), None)


def in_steps(snapshot: Snapshot, samples: Samples) -> Rows:
    """Those of its one kind, after the warm-up. Without steps, all but other threads'."""
    sums, kind = samples.sums, watched.only_kind(snapshot)
    if kind is None:
        return np.extract(sums["state"] != OTHER_THREAD, sums)
    own = watched.of_kind(snapshot, sums, kind)
    steady = own[own["step"] >= watched.first_steady_index(snapshot)]
    return steady if len(steady) or snapshot.warmup_steps else own


def _covered(snapshot: Snapshot, samples: Samples) -> Rows:
    """All, unless the snapshot is of some kinds only, or lacks its warm-up."""
    sums, kinds = samples.sums, watched.kinds_of(snapshot)
    if watched.is_whole_run(snapshot) or not sums["kind"].any():
        return sums
    if len(kinds) == 1 and snapshot.warmup_steps:
        return in_steps(snapshot, samples)
    own = [watched.of_kind(snapshot, sums, kind) for kind in kinds]
    if snapshot.warmup_steps and not snapshot.unrecorded_steps:
        firsts = (watched.of_kind(snapshot, snapshot.steps, kind)["index"][:1] for kind in kinds)
        own = [rows[rows["step"] >= first.sum()] for rows, first in zip(own, firsts, strict=True)]
    return np.concatenate([sums[:0], *own])


def _of_process(samples: Samples, rows: Rows) -> Iterator[Function]:
    stacks, rows = Stacks(samples), rows[rows["state"] != OPERATOR]
    by_frame = np.bincount(rows["frame"], rows["ns"])
    times: defaultdict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for frame in np.flatnonzero(by_frame[1:]).tolist():
        time_us = float(by_frame[frame + 1]) / 1e3
        times[stacks.functions[frame + 1]][0] += time_us
        for function in {stacks.functions[at] for at in stacks.path(frame + 1)}:
            times[function][1] += time_us
    for function, (self_us, total_us) in times.items():
        code = samples.functions[function]
        yield Function(code.name, code.file, code.line, samples.process, self_us, total_us)


def functions(snapshot: Snapshot) -> list[Function] | None:
    """Costliest first, by their own time. None if the stacks were not sampled."""
    if not snapshot.python:
        return None
    found = [f for one in snapshot.python for f in _of_process(one, _covered(snapshot, one))]
    return sorted(found, key=lambda function: (-function.self_time_us, -function.total_time_us))
