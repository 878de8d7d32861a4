"""Made-up timelines, in microseconds, whose gaps can be worked out on paper."""

import random
from collections import Counter

import numpy as np
import pytest

from torchprof import _core
from torchprof.analysis.idle import CAUSES, gaps
from torchprof.data.table import PHASES, Kind
from torchprof.data.timeline import EVENT


class Timeline:
    def __init__(self):
        self.strings, self.rows = [""], []

    def add(self, name, start, end, kind=Kind.MARKER, phase="other", thread=1, link=0, device=0):
        self.strings.append(name)
        name, phase = len(self.strings) - 1, PHASES.index(phase)
        self.rows.append((1000 * start, 1000 * end, 0, name, thread, link, kind, phase, device, 0))
        return self

    def kernel(self, launched, start, end, call="cuLaunchKernel", returns=None):
        link = len(self.rows) + 1
        self.add(call, launched, returns or launched + 1, Kind.LAUNCH, link=link)
        return self.add("kernel", start, end, Kind.KERNEL, thread=7, link=link, device=1)

    def gaps(self, start, end):
        return gaps(np.array(self.rows, EVENT), self.strings, 1000 * start, 1000 * end)

    def idle(self, start, end):
        sums = Counter()
        for gap in self.gaps(start, end):
            sums[CAUSES[gap["cause"]]] += (gap["end"] - gap["start"]) // 1000
        return sums


def test_a_wait_for_data_counts_only_where_the_gpu_has_run_dry():
    timeline = Timeline().kernel(0, 5, 3000).add("load", 1000, 9000, phase="data")
    assert timeline.kernel(9020, 9030, 9500).idle(5, 9500) == {
        "data loading": 6000,
        "launch overhead": 30,
    }


def test_another_threads_loading_is_no_cause_but_its_collection_is():
    timeline = Timeline().kernel(0, 5, 10).kernel(5000, 5005, 5010)
    timeline.add("load", 0, 5000, phase="data", thread=2)
    timeline.add("garbage collection", 1000, 3000, thread=2)
    assert timeline.idle(5, 5010) == {"garbage collection": 2000, "unexplained": 990 + 2005}


def test_overlapping_causes_are_charged_once():
    timeline = Timeline().kernel(0, 5, 100).kernel(1095, 1100, 1200)
    timeline.add("load", 100, 1000, phase="data").add("garbage collection", 200, 500)
    timeline.add("compile f", 400, 700, phase="compile").add("cudaMalloc", 900, 950, Kind.LAUNCH)
    timeline.add("cudaMalloc", 1000, 1050, Kind.LAUNCH)
    assert timeline.idle(5, 1200) == {
        "compilation": 300,
        "garbage collection": 200,
        "data loading": 400,
        "allocation": 50,
        "launch overhead": 50,
    }


@pytest.mark.parametrize(("waited", "charged"), [(900, 300), (10, 10)])
def test_a_synchronisation_explains_no_more_than_the_host_waited(waited, charged):
    timeline = Timeline().kernel(0, 5, 1000).add("cuStreamSynchronize", 1000 - waited, 1000)
    timeline.kernel(1190, 1200, 1210).kernel(1300, 1310, 1320)
    assert timeline.idle(5, 1320) == +Counter(
        {"synchronisation": charged, "launch overhead": 300 - charged}
    )


def test_a_blocking_copy_is_part_of_the_wait_after_it():
    timeline = Timeline().kernel(0, 5, 1000).kernel(10, 1000, 1002, "cuMemcpyDtoHAsync", 1003)
    timeline.add("cuStreamSynchronize", 1005, 1006).kernel(1390, 1402, 1500)
    assert timeline.idle(5, 1500) == {"synchronisation": 400}


def test_the_host_is_not_blamed_for_work_that_was_queued():
    timeline = Timeline().kernel(0, 5, 100).kernel(2, 103, 200).kernel(4, 900, 1000)
    timeline.add("load", 10, 1000, phase="data")
    assert timeline.idle(5, 1000) == {"launch overhead": 3, "unexplained": 700}
    assert timeline.gaps(5, 1000)["queued"].all()


@pytest.mark.parametrize("seed", range(20))
def test_the_gaps_are_exactly_the_time_without_work(seed):
    chance, timeline, busy = random.Random(seed), Timeline(), np.zeros(2000, bool)
    for _ in range(30):
        start = chance.randrange(1, 1900)
        end = start + chance.randrange(60)
        timeline.kernel(chance.randrange(start), start, end)
        busy[start:end] = True
        name = chance.choice(["cudaFree", "cuCtxSynchronize_v2", "garbage collection", "range"])
        start = chance.randrange(1900)
        timeline.add(name, start, start + chance.randrange(200), phase=chance.choice(PHASES))
    chance.shuffle(timeline.rows)
    charged = np.zeros(2000, int)
    for gap in timeline.gaps(100, 1950):
        charged[gap["start"] // 1000 : gap["end"] // 1000] += 1
    assert charged.tolist() == [int(100 <= at < 1950 and not busy[at]) for at in range(2000)]


def test_stalls_are_told_by_their_whole_names():
    names = ["cudaMalloc", "cuMemAlloc_v2", "cudaMallocAsync", "hipDeviceSynchronize", "cuddle", ""]
    kinds = [_core.STALLS[_core.stall_named(name)] for name in names]
    assert kinds == ["malloc", "malloc", "", "wait", "", ""]


def test_callers_follow_each_threads_nesting_and_launches():
    timeline = Timeline().add("inner", 10, 20, Kind.OP).add("same times", 10, 20, Kind.OP)
    timeline.add("module", 0, 50, Kind.MODULE).add("elsewhere", 12, 14, Kind.OP, thread=2)
    timeline.kernel(12, 70, 80).add("later", 20, 60, Kind.OP)
    callers = _core.find_callers(np.array(timeline.rows, EVENT))
    assert np.frombuffer(callers, np.int64).tolist() == [1, 2, -1, -1, 0, 4, -1]


@pytest.mark.parametrize(("busy_until", "charged"), [(10, 0), (700, 400)])
def test_an_earlier_allocation_is_not_charged_twice(busy_until, charged):
    """It takes 900, and the GPU pays for that with its first 900 of idle time."""
    timeline = Timeline().kernel(0, 5, busy_until).add("cudaMalloc", 100, 1000, Kind.LAUNCH)
    timeline.kernel(1000, 1000, 1100).kernel(1490, 1500, 1600)
    assert timeline.idle(1100, 1600)["allocation"] == charged
