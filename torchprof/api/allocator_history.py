"""PyTorch's own snapshot of the CUDA allocator, for its memory viewer."""

import pickle
from collections.abc import Callable

import torch

from torchprof.data.files import PathLike, replacing

MAX_ENTRIES = 100_000


def write_memory_snapshot(run: Callable[[], object], path: PathLike) -> None:
    """History that the program records is left on, and then holds this call too."""
    ours = not torch._C._cuda_isHistoryEnabled()
    if ours:
        torch.cuda.memory._record_memory_history(stacks="python", max_entries=MAX_ENTRIES)
    try:
        run()
        torch.cuda.synchronize()
        snapshot = torch.cuda.memory._snapshot()
    finally:
        if ours:
            torch.cuda.memory._record_memory_history(enabled=None)
    with replacing(path) as file:
        pickle.dump(snapshot, file)
