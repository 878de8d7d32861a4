"""Drives the stand-in for CUPTI. A process can load only one CUPTI, so use it in a fork."""

import ctypes
import json
from pathlib import Path

import pytest
from torch import nn

from tests.support import by, shared_library
from torchprof.data.snapshot import Detail
from torchprof.record import cuda
from torchprof.record.engine import ENGINE
from torchprof.record.sources.gpu import Gpu

CAPTURED = json.loads(Path(__file__).with_name("records.json").read_text())["records"]
# Not a product, which outside an operator would get a note on its unknown FLOPs.
KERNEL = next(record for record in CAPTURED if "elementwise" in (record["mangled"] or ""))
MS = 1_000_000
both_ways = pytest.mark.parametrize("slot_taken", [False, True], ids=["callbacks", "positions"])
CALLS = {
    "kernel": b"cuLaunchKernel",
    "copy": b"cuMemcpyHtoDAsync_v2",
    "memset": b"cuMemsetD8Async_ptsz",
}
_STATE = "version slot_taken ticks_per_ns dropped next_correlation withhold subscribed "
_STATE += "kinds_enabled finalized synchronized pushed calls launch_result readable_records "
_STATE += "clock_hangs flush_hangs flushing synchronize_hangs finalize_hangs finalizers "
_STATE += "unsafe_finalizes turn first_failure first_recovery "
_STATE += "busy_until capturing events_recorded calls_in_capture "
_STATE += "call_hangs on_their_way freed_in_use"


class _State(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in _STATE.split()]


class _Changes(ctypes.Structure):
    _fields_ = [
        *(
            (n, ctypes.c_uint64)
            for n in ("start", "end", "node", "correlation", "device", "stream")
        ),
        ("name", ctypes.c_char_p),
    ]


def build(folder):
    source = Path(__file__).with_name("standin.c")
    return shared_library(source, folder, "cupti.h", "cuda.h", "crt/host_defines.h")


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self):
        self.function()


def kernel_calls(profile, *keys):
    return {key[:-1]: calls for key, calls in by(profile, *keys, "kernel").items() if key[-1]}


class StandIn:
    def __init__(self, path):
        self.library = ctypes.CDLL(str(path))
        self.library.standin_time.restype = ctypes.c_uint64
        self.library.standin_call.restype = ctypes.c_uint32
        self.library.standin_call.argtypes = ctypes.c_char_p, ctypes.c_uint64
        self.library.standin_graph_node.argtypes = ctypes.c_uint64, ctypes.c_uint64
        self.state = _State.in_dll(self.library, "standin")
        self._names = {}  # records point at them
        cuda.DRIVER, cuda.cupti_paths = str(path), lambda: [str(path)]
        ENGINE.prepare(Detail())
        ENGINE.source(Gpu).ready = True
        ENGINE.source(Gpu)._follow_memory = lambda wanted: None

    def fail(self, function, turns=range(1 << 62)):
        """Those of its calls from now on fail."""
        state = self.state
        state.turn, state.first_failure, state.first_recovery = 0, turns.start, turns.stop
        (ctypes.c_char * 64).in_dll(self.library, "standin_failing").value = function.encode()

    def now(self):
        return self.library.standin_time()

    def call(self, name=b"cuLaunchKernel", makes_node=0):
        return self.library.standin_call(name, makes_node)

    def record(
        self, correlation, start, end, captured=KERNEL, name=None, node=0, device=0, stream=7
    ):
        name = self._names.setdefault(
            name or captured["mangled"], (name or captured["mangled"] or "").encode()
        )
        raw = bytes.fromhex(captured["bytes"])
        changes = _Changes(start, end, node, correlation, device, stream, name)
        self.library.standin_replay(raw, ctypes.c_size_t(len(raw)), ctypes.byref(changes))

    def launch(self, nanoseconds=1000, captured=KERNEL, **changes):
        correlation, start = self.call(CALLS[captured["kind"]]), self.now()
        self.record(
            correlation, start, start + nanoseconds * self.state.ticks_per_ns, captured, **changes
        )

    def end_buffer(self):
        self.library.standin_end_buffer()

    def pop_all(self):
        popped = ctypes.byref(ctypes.c_uint64())
        while not self.library.cuptiActivityPopExternalCorrelationId(0, popped):
            pass
