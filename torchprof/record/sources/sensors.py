"""Reads the energy, clock, throttling and busy time of the GPUs in use, through NVIDIA's
nvidia-ml-py. It sets nothing. Without that package or its driver, all of them stay unknown."""

import importlib
import statistics
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch

from torchprof.data.columns import UNKNOWN, Rows
from torchprof.data.light import READINGS
from torchprof.record import cuda

INTERVAL_S = 0.5
# A reading holds the GIL, so they are this much rarer once no card has been throttled for so long.
CALM_RATIO, CALM_INTERVALS = 4, 20
# Energy takes milliseconds to read. So it and the busy time are read after half of the time so
# far, and at least this often.
LONGEST_SLOW_GAP_NS = 10 * 10**9
MOST_READINGS, AGE_PER_GAP = 4096, 128
# The power cap, the hardware's slowdown, two thermal ones and the power brake.
THROTTLING = 0x4 | 0x8 | 0x20 | 0x40 | 0x80


class _Card:
    def __init__(self, nvml: Any, index: int, undo: ExitStack) -> None:
        self._nvml = nvml
        uuid = torch.cuda.get_device_properties(index).uuid
        self._handle = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        self._energy_mj: int | None = None
        self._samples: list[Any] = []  # GPM's last and next
        self._has_sample = False
        with suppress(nvml.NVMLError, AttributeError):
            if nvml.nvmlGpmQueryDeviceSupport(self._handle).isSupportedDevice:
                for _ in range(2):
                    self._samples.append(nvml.nvmlGpmSampleAlloc())
                    undo.callback(nvml.nvmlGpmSampleFree, self._samples[-1])

    def throttled(self) -> float:
        return bool(self._nvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._handle) & THROTTLING)

    def gigahertz(self) -> float:
        return float(
            self._nvml.nvmlDeviceGetClockInfo(self._handle, self._nvml.NVML_CLOCK_SM) / 1e3
        )

    def millijoules(self) -> float:
        """Since the last call."""
        now = int(self._nvml.nvmlDeviceGetTotalEnergyConsumption(self._handle))
        before, self._energy_mj = self._energy_mj, now
        return 0 if before is None else max(0, now - before)

    def busy(self) -> float | None:
        """The share of the time since the last call in which any kernel ran."""
        if len(self._samples) < 2:
            return None
        nvml, (last, new), had_sample = self._nvml, self._samples, self._has_sample
        nvml.nvmlGpmSampleGet(self._handle, new)
        self._samples, self._has_sample = [new, last], True
        if not had_sample:
            return 0
        ask = nvml.c_nvmlGpmMetricsGet_t(
            version=nvml.NVML_GPM_METRICS_GET_VERSION, numMetrics=1, sample1=last, sample2=new
        )
        ask.metrics[0].metricId = nvml.NVML_GPM_METRIC_GRAPHICS_UTIL
        nvml.nvmlGpmMetricsGet(ask)
        share = float(ask.metrics[0].value) / 100
        return min(share, 1) if share >= 0 and not ask.metrics[0].nvmlReturn else None


class Sensors:
    """One thread reads and closes it, and any may ask for its readings."""

    def __init__(self, now: Callable[[], int]) -> None:
        self._now = now
        self._rows: list[tuple[int, ...]] = []
        self._sums: dict[str, float] = dict.fromkeys(READINGS.names[1:], 0)
        self._lacking: set[str] = set()
        self._nvml: Any = None
        self._cards: dict[int, _Card] = {}
        self._undo = ExitStack()
        self._last = self._last_slow = 0  # times of readings; 0 before the first since a start
        self._unavailable = False
        self._calm_readings = 0  # in a row

    def interval_s(self) -> float:
        """Until the next reading."""
        return INTERVAL_S * (CALM_RATIO if self._calm_readings >= CALM_INTERVALS else 1)

    def _find_cards(self) -> None:
        new = [gpu.index for gpu in cuda.describe_gpus() if gpu.index not in self._cards]
        if new and not self._cards:
            self._nvml = importlib.import_module("pynvml")
            self._nvml.nvmlInit()
            self._undo.callback(self._nvml.nvmlShutdown)
        self._cards |= {index: _Card(self._nvml, index, self._undo) for index in new}

    def _add(self, name: str, ask: Callable[[_Card], float | None], times: float) -> int:
        """Adds the cards' mean answer, `times` over. What a card refuses once stays unknown."""
        answers: list[float | None] = [None]
        if name not in self._lacking:
            with suppress(self._nvml.NVMLError):
                answers = [ask(card) for card in self._cards.values()]
        if None in answers:
            self._lacking.add(name)
            return UNKNOWN
        self._sums[name] += times * statistics.fmean(answer or 0 for answer in answers)
        return round(self._sums[name])

    def read(self) -> None:
        throttled_ns = self._sums["throttled_ns"]
        self._read()
        is_calm = self._sums["throttled_ns"] == throttled_ns
        self._calm_readings = self._calm_readings + 1 if is_calm else 0

    def _read(self) -> None:
        if self._unavailable or not torch.cuda.is_initialized():
            return
        slow_gap_ns = min(self._sums["watched_ns"] / 2, LONGEST_SLOW_GAP_NS)
        slow = not self._last_slow or self._now() - self._last_slow >= slow_gap_ns
        try:
            if slow:
                self._find_cards()
        except Exception:  # no package, no library, or a part of a card that NVML cannot name
            self._unavailable = True
        if self._unavailable or not self._cards:
            return
        now = self._now()
        gap_ns, self._last = now - (self._last or now), now
        self._sums["watched_ns"] += gap_ns
        row = [now, round(self._sums["watched_ns"])]
        row.append(self._add("throttled_ns", _Card.throttled, gap_ns))
        row.append(self._add("cycles", _Card.gigahertz, gap_ns))
        if slow:
            gap_ns, self._last_slow = now - (self._last_slow or now), now
            row.append(self._add("energy_mj", _Card.millijoules, len(self._cards)))
            row.append(self._add("busy_ns", _Card.busy, gap_ns))
        self._keep((*row, *[UNKNOWN] * (len(READINGS.names) - len(row))))

    def _keep(self, newest: tuple[int, ...]) -> None:
        """Older ones are thinned out, and those with the energy last."""
        self._rows.append(newest)
        if len(self._rows) <= MOST_READINGS:
            return
        now, kept = newest[0], self._rows[:1]
        for row in self._rows[1:]:
            least_ns = (now - row[0]) // AGE_PER_GAP
            if row[0] - kept[-1][0] >= least_ns:
                kept.append(row)
            elif row[-2] > kept[-1][-2] == UNKNOWN:
                kept[-1] = row
        self._rows = kept

    def close(self) -> None:
        self._cards, self._last, self._last_slow, self._calm_readings = {}, 0, 0, 0
        with suppress(Exception):
            self._undo.close()

    def readings(self) -> Rows:
        return np.array(list(self._rows), READINGS.dtype)
