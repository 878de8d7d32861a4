"""One stretch of recording, from its start to its snapshot."""

from dataclasses import replace

import msgspec
import numpy as np

from torchprof import _core
from torchprof.data.native import NativeReader
from torchprof.data.snapshot import Run, Snapshot
from torchprof.data.timeline import EVENT, Piece
from torchprof.record import cuda
from torchprof.record.engine import ENGINE, Hold
from torchprof.record.patches import harmless
from torchprof.record.run import describe_run

_TALLIES_OF = {"gpu": "_records", "memory": "_blocks", "ops": "_backward"}


class Recording:
    """Open from its making. In a forked child it is closed, and has nothing to give."""

    def __init__(
        self,
        hold: Hold,
        name: str,
        *,
        infer_steps: bool = False,
        first_step: int = 0,
        warmed_up: bool = False,
        owner: int | None = None,
    ) -> None:
        """With an `owner`, only what runs inside that profiler's regions counts."""
        self._hold, self._name, self._owner = hold, name, owner
        self._first_step, self._warmed_up, self._infer_steps = first_step, warmed_up, infer_steps
        ENGINE.prepare(hold.wanted)
        with ENGINE.turn():
            if not self.is_open():
                ENGINE.acquire(hold)
            try:
                self.restart()
            except BaseException:
                ENGINE.release(hold)
                raise

    def restart(self) -> None:
        """Forgets all so far."""
        self._first_spilled = _core.read_timeline(_core.now(), True)[1]
        self._native = _core.Recording(self._infer_steps)

    def step(self) -> None:
        self._native.step()

    def is_open(self) -> bool:
        return ENGINE.holds(self._hold)

    def read(self) -> Snapshot | None:
        """Everything so far, once the GPU has finished it."""
        with ENGINE.turn():
            if not self.is_open():
                return None
            try:
                launches = self._freeze(wait=True)[0]
                ENGINE.flush_gpu()
                return self._snapshot(launches)
            finally:
                self._native.thaw()

    def close(self, wait: bool = True) -> Snapshot | None:
        """Only the program's own threads may `wait` for the GPU: another could break a capture."""
        with ENGINE.turn():
            if not self.is_open():
                return None
            try:
                ENGINE.dismiss_passengers(self._hold)
                launches, synchronized = self._freeze(wait)
                ENGINE.flush_gpu()
                ENGINE.leave_gpu(self._hold, lambda: synchronized)
                return self._snapshot(launches)
            finally:
                self._native.close()
                ENGINE.release(self._hold)

    def _freeze(self, wait: bool) -> tuple[int, bool]:
        # The wall time includes the wait for the GPU; the second wait is for other threads' work.
        synchronized = wait and ENGINE.collector.synchronize()
        launches = self._native.tallies()[_core.TALLIES.index("launches")]
        self._native.freeze()
        harmless(ENGINE.modules.identify_tensors)()
        return launches, synchronized and ENGINE.collector.synchronize()

    def _timeline(self, run: Run, start: int, end: int) -> tuple[Piece, ...]:
        if run.detail.timeline == "off":
            return ()
        full = run.detail.timeline == "full"
        events, spilled, forgotten_until = _core.read_timeline(start, full)
        piece = Piece(start, end, max(start, forgotten_until + 1), np.frombuffer(events, EVENT))
        if full:
            kept = range(self._first_spilled, spilled)
            piece = replace(piece, complete_from=start, spill=ENGINE.spill, spilled=kept)
        return (piece,)

    def _tallies(self, run: Run, launches: int) -> dict[str, int]:
        tallies = dict(zip(_core.TALLIES, self._native.tallies(), strict=True))
        tallies["launches"] = launches if run.detail.gpu and self._owner is None else 0
        unwanted = tuple(end for name, end in _TALLIES_OF.items() if not getattr(run.detail, name))
        return {name: n for name, n in tallies.items() if n and not name.endswith(unwanted)}

    def _snapshot(self, launches: int) -> Snapshot:
        detail, gpus = self._hold.got, cuda.describe_gpus() if ENGINE.cuda_ready else ()
        if not ENGINE.cuda_ready:  # so there was no GPU work to miss
            detail = msgspec.structs.replace(detail, gpu=True)
        run = describe_run(self._name, detail, gpus, self._warmed_up)
        reader = NativeReader(self._native, run, self._owner)
        parts, bounds = reader.parts()
        start, end = bounds[0], bounds[-1]
        shortage = reader.shortage(_core.read_shortage(), start)
        timeline = self._timeline(run, start, end)
        return Snapshot(
            run=run,
            strings=self._native.names(),  # last, since other threads go on adding to them
            parts=parts,
            steps=reader.steps(self._first_step),
            curves=reader.curves(),
            tallies=self._tallies(run, launches),
            notes=tuple(self._hold.notes),
            shortage=shortage,
            timeline=timeline,
            communication=reader.communication(),
        )
