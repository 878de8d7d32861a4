import time

import pytest
import torch

from tests.support import assert_rows_add_up, by
from torchprof import Profiler


def run(steps, tail_s):
    with Profiler() as profiler:
        for _ in range(steps):
            torch.ones(4)
            profiler.step()
        torch.zeros(4)
        time.sleep(tail_s)
    return profiler.profile


@pytest.mark.parametrize("steps", [3, 7, 24, 100, 1000])
def test_reports_leave_out_what_ran_long_after_the_steps(steps):
    whole = run(steps, 0.1)
    warm = whole.without_warmup()
    assert by(whole, "op")["aten::zeros"] == 1
    assert "aten::zeros" not in by(warm, "op")
    assert by(warm, "op")["aten::ones"] == warm.summary.recorded_steps == len(warm.steps)
    assert warm.steps[-1].index + 1 > steps * 8 / 9
    assert "after the steps are left out" in " ".join(warm.quality.notes)
    assert warm.without_warmup().to_dict() == warm.to_dict()
    assert_rows_add_up(warm)
