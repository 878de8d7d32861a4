"""Whether sampling can afford to follow the GPU's memory. Once torch's allocator has our tracker,
it builds an entry for each event for good, also between windows."""

from torchprof.analysis.overhead import exposed_share
from torchprof.data.snapshot import Snapshot
from torchprof.record.engine import ENGINE
from torchprof.record.sources.gpu import Gpu

NS_PER_BLOCK = 300
SHARE_OF_LIMIT = 0.5  # windows need the rest


class AllocatorCost:
    def __init__(self) -> None:
        self._gpu = ENGINE.source(Gpu)
        self._was_there = self._gpu.has_allocator_tracker  # then there is nothing to choose
        self._blocks_a_step = self._pct = 0.0
        self._exposed = 1.0  # until a window shows that the host is ahead of the GPU
        self._step = self._blocks = 0

    def count_from(self, step: int) -> None:
        self._step, self._blocks = step, self._gpu.blocks_allocated()

    def affordable(self, step: int, typical_ns: float, limit_pct: float) -> bool:
        """Asked before each window, it goes by the steps since the last."""
        blocks = self._gpu.blocks_allocated()
        self._blocks_a_step = max(0, blocks - self._blocks) / max(step - self._step, 1)
        self._step, self._blocks = step, blocks
        self._pct = 100 * self._price_ns() / max(typical_ns, 1)
        return self._gpu.has_allocator_tracker or self._pct <= SHARE_OF_LIMIT * limit_pct

    def learn(self, window: Snapshot) -> None:
        self._exposed = exposed_share(window)

    def _price_ns(self) -> float:
        return NS_PER_BLOCK * self._blocks_a_step * self._exposed

    def ns_a_step(self) -> int:
        return (
            round(self._price_ns())
            if self._gpu.has_allocator_tracker and not self._was_there
            else 0
        )

    def refusal(self) -> str:
        return (
            f"memory is not recorded: following {self._blocks_a_step:,.0f} GPU allocations a step "
            f"would cost {self._pct:.2g}% for good, which takes a max_overhead_pct of "
            f"{self._pct / SHARE_OF_LIMIT:.2g} or more"
        )
