"""Attaches CUPTI while it is wanted and free. The caller holds the engine's lock."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from torchprof import _core
from torchprof.data.snapshot import Gpu

DRIVER = "libcuda.so.1"
STAYS_LOADED = "CUPTI stays loaded, which slows launches a little"
_NVIDIA_TOOLS = (
    "NSYS_PROFILING_SESSION_ID",
    "NV_COMPUTE_PROFILER_PERFWORKS_DIR",
    "CUDA_INJECTION64_PATH",
)


def gpu_count() -> int:
    """It does not initialise CUDA, which would break the program's forks."""
    return _count_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))


@functools.cache
def _count_gpus(_visible: str | None) -> int:
    return torch.cuda.device_count() if torch.version.cuda else 0


def when_initialized(callback: Callable[[], None]) -> None:
    torch.cuda._lazy_call(callback)


def is_capturing() -> bool:
    # The question itself would make a context on a device that has none.
    return bool(
        torch.cuda.is_initialized()
        and torch._C._cuda_hasPrimaryContext(torch.cuda.current_device())  # type: ignore[attr-defined]
        and torch.cuda.is_current_stream_capturing()
    )


def blocks_allocated() -> int:
    """So far, on all GPUs. Asking makes no context."""
    if not torch.cuda.is_initialized():
        return 0
    try:
        stats = [torch.cuda.memory_stats_as_nested_dict(gpu) for gpu in range(gpu_count())]
    except RuntimeError:  # a pluggable allocator keeps no statistics, and takes no tracker
        return 0
    return sum(int(of_gpu["allocation"]["all"]["allocated"]) for of_gpu in stats)


def _has_driver() -> bool:
    try:
        _core.load_driver(DRIVER)
    except OSError:
        return False
    return True


def synchronize() -> bool:
    """False during a graph capture, which waiting would break, and after a CUDA error."""
    return _has_driver() and not is_capturing() and _core.synchronize_gpus()


def cupti_paths() -> list[str]:
    """The bare name comes first: it finds the copy that torch has loaded, and two would clash."""
    name = f"libcupti.so.{(torch.version.cuda or '').partition('.')[0]}"
    return [
        name,
        *(str(path) for entry in sys.path for path in Path(entry).glob(f"nvidia/*/lib/{name}")),
    ]


def load_cupti() -> None:
    errors = []
    for path in cupti_paths():
        try:
            return _core.load_cupti(path)
        except OSError as error:
            errors.append(error)
    raise OSError(
        f"CUPTI did not load ({errors[0]}); pip install the nvidia-cuda-cupti of your torch"
    )


def torch_profiler_is_running() -> bool:
    return bool(
        torch.autograd.profiler._is_profiler_enabled or torch._C._autograd._profiler_enabled()
    )


class Collector:
    def __init__(self) -> None:
        self.attached = False
        self._has_slot = False

    def attach(self) -> None:
        """Raises OSError with the reason why GPU work cannot be recorded."""
        if not torch.version.cuda and torch.version.hip:
            raise OSError("only NVIDIA GPUs are supported")
        if any(name in os.environ for name in _NVIDIA_TOOLS):
            raise OSError("an NVIDIA tool such as Nsight is using CUPTI")
        _core.load_driver(DRIVER)
        load_cupti()
        self._has_slot = _core.attach_cupti()
        self.attached = True

    def synchronize(self) -> bool:
        return self.attached and synchronize()

    def detach(self, finalize: bool, synchronized: bool) -> str | None:
        """Returns what stays behind, if anything."""
        was_attached, self.attached = self.attached, False
        if failure := _core.detach_cupti(finalize, synchronized):
            return f"{STAYS_LOADED}, because {failure}"
        if not was_attached or (finalize and self._has_slot):
            return None
        cause = "detach is off" if self._has_slot else "torch.profiler has run in this process"
        return f"{STAYS_LOADED}, because {cause}"


def describe_gpus() -> tuple[Gpu, ...]:
    """Those that the program has used."""
    return tuple(Gpu(*facts) for facts in _core.describe_gpus()) if _has_driver() else ()
