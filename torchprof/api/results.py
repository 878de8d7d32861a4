"""What one call of a region cost, as plain data. Times here are seconds."""

import dataclasses
import time
from dataclasses import dataclass
from typing import Any

from torchprof import _core
from torchprof.data import units
from torchprof.views import text

Reading = tuple[int, int, int, int, int, int, int, int, int]

_UNIX_OFFSET_NS = time.time_ns() - _core.now()


@dataclass
class MemorySnapshot:
    """An allocator's state at one moment, in bytes. `cpu_memory` is the process's resident size."""

    timestamp: float
    allocated_memory: int
    reserved_memory: int
    max_memory_allocated: int
    max_memory_reserved: int
    active_memory: int
    inactive_memory: int
    cpu_memory: int
    device_id: int = 0
    operation: str | None = None
    stack_trace: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclass
class ProfileResult:
    """One call of a region. `execution_time` is the longer of the host's time and the span of the
    GPU work launched inside. Allocated and freed are the two sides of the net change."""

    function_name: str
    execution_time: float
    memory_before: MemorySnapshot
    memory_after: MemorySnapshot
    memory_peak: MemorySnapshot
    memory_allocated: int
    memory_freed: int
    tensors_created: int
    tensors_deleted: int
    call_count: int = 1
    cpu_time: float = 0.0
    gpu_time: float = 0.0

    def memory_diff(self) -> int:
        return self.memory_after.allocated_memory - self.memory_before.allocated_memory

    def peak_memory_usage(self) -> int:
        return self.memory_peak.allocated_memory

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {
            "memory_diff": self.memory_diff(),
            "peak_memory_usage": self.peak_memory_usage(),
        }

    def __str__(self) -> str:
        gpu = f" (GPU {units.duration(1e6 * self.gpu_time)})" if self.gpu_time else ""
        change = f"{'+' if self.memory_diff() > 0 else ''}{units.size(self.memory_diff())}"
        time, peak = units.duration(1e6 * self.execution_time), units.size(self.peak_memory_usage())
        return f"{text.printable(self.function_name)}: {time}{gpu}, memory {change}, peak {peak}"


def make_snapshot(
    reading: Reading, device_id: int, operation: str, stack: str | None = None
) -> MemorySnapshot:
    seconds = (reading[0] + _UNIX_OFFSET_NS) / 1e9
    return MemorySnapshot(seconds, *reading[1:8], device_id, operation, stack)


def make_result(
    raw: tuple[str, str | None, int, int, int, int, Reading, Reading],
    device_id: int,
    with_blocks: bool,
) -> ProfileResult:
    name, stack, execution_ns, host_ns, gpu_ns, peak, before, after = raw
    change, blocks = after[1] - before[1], after[-1] - before[-1] if with_blocks else 0
    at_peak = make_snapshot(after, device_id, f"peak_{name}", stack)
    at_peak.allocated_memory = at_peak.active_memory = peak
    at_peak.reserved_memory = max(peak, before[2], after[2])
    return ProfileResult(
        function_name=name,
        execution_time=execution_ns / 1e9,
        memory_before=make_snapshot(before, device_id, f"before_{name}", stack),
        memory_after=make_snapshot(after, device_id, f"after_{name}", stack),
        memory_peak=at_peak,
        memory_allocated=max(change, 0),
        memory_freed=max(-change, 0),
        tensors_created=max(blocks, 0),
        tensors_deleted=max(-blocks, 0),
        cpu_time=host_ns / 1e9,
        gpu_time=gpu_ns / 1e9,
    )
