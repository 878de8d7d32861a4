"""The step without the profiler: where it is measured, and what is then left unrecorded."""

import json
import time

import pytest
import torch
from torch import nn

import torchprof
from tests.api.sampled import run_until
from tests.support import by
from torchprof import Profiler, profile_model
from torchprof.cli import main
from torchprof.record.engine import ENGINE


class SlowWhileRecorded(nn.Linear):
    """Takes 4 ms, and 20 more under the profiler."""

    def __init__(self):
        super().__init__(2, 2)
        self.recorded = []

    def forward(self, batch):
        self.recorded.append(ENGINE.running())
        time.sleep(0.024 if ENGINE.running() else 0.004)
        return super().forward(batch)


def run(steps, **options):
    model = SlowWhileRecorded()
    with Profiler(**options) as profiler:
        for _ in range(steps):
            model(torch.ones(2))
            profiler.step()
    return profiler.profile, model.recorded


def assert_measured(profile):
    assert profile.unprofiled.measured
    assert 4000 <= profile.unprofiled.step_time_us < 20_000
    assert "Measured without the profiler; recorded " in str(profile)


def test_control_steps_are_few_and_the_totals_say_that_they_are_missing(tmp_path):
    profile, recorded = run(15, control_steps=True)
    assert recorded == [True] * 6 + [False] * 5 + [True] * 4
    assert (profile.summary.steps, profile.summary.recorded_steps) == (15, 9)
    assert by(profile, "op")["aten::linear"] == 9
    assert min(step.wall_time_us for step in profile.steps if step.live_bytes) >= 24_000
    assert_measured(profile)
    profile.save(tmp_path / "run.tprof")
    assert torchprof.load(tmp_path / "run.tprof").unprofiled == profile.unprofiled


def test_a_schedules_waiting_steps_are_measured_and_its_warm_up_is_not():
    profile, _ = run(14, schedule=torch.profiler.schedule(wait=2, warmup=3, active=2))
    assert_measured(profile)


def test_without_unrecorded_steps_it_is_estimated_and_a_sleep_is_no_cost_of_ours():
    profile, recorded = run(5)
    assert all(recorded)
    assert not profile.unprofiled.measured
    slowest_us = max(step.wall_time_us for step in profile.steps)
    assert 23_900 < profile.unprofiled.step_time_us < slowest_us
    assert profile.to_dict()["unprofiled"] == vars(profile.unprofiled)


def test_profile_model_measures_its_warm_up_with_no_more_calls():
    model = SlowWhileRecorded()
    profile = profile_model(model, torch.ones(2), 5, 3).profile
    assert model.recorded == [True, False, False, False, True, True, True, True]
    assert profile.summary.steps == 3
    assert_measured(profile)


def test_profile_model_keeps_recording_where_the_first_call_leaves_a_tensor():
    kept = []

    def caching(batch):
        kept[:] = kept or [torch.ones(1 << 18)]
        return batch + 1

    profile = profile_model(caching, torch.ones(2)).profile
    assert not profile.unprofiled.measured
    assert profile.summary.start_bytes == 1 << 20


@pytest.mark.parametrize("other", [{"max_overhead_pct": 1}, {"schedule": lambda _: None}])
def test_control_steps_go_with_a_policy_that_has_its_own(other):
    assert Profiler(control_steps=True, **other).config.control_steps


def test_a_profile_without_a_timeline_has_an_estimate_and_says_why_no_prediction():
    profile, _ = run(3, timeline="off")
    assert profile.unprofiled.step_time_us > 23_000
    with pytest.raises(ValueError, match="timeline='off'"):
        profile.what_if(2, "host")


def test_the_command_predicts_on_the_host_for_a_run_without_a_gpu(tmp_path, capsys):
    profile, _ = run(5)
    profile.save(path := tmp_path / "run.tprof")
    arguments = ["what-if", str(path), "--speedup", "4", "--where", "module=SlowWhileRecorded"]
    assert main([*arguments, "--json"]) == 0
    predicted = json.loads(capsys.readouterr().out)
    assert predicted["saves_us"] >= 0.75 * 23_900
    assert predicted["step_time_us"] >= 0.25 * 23_900
    assert main(arguments) == 0
    assert ": saves " in capsys.readouterr().out
    assert main([*arguments, "--where", "op=nothing"]) == 2
    assert "op='nothing'" in capsys.readouterr().err


def test_throughput_is_that_of_the_headlines_step():
    model = SlowWhileRecorded()
    with Profiler(control_steps=True) as profiler:
        for _ in range(15):
            model(torch.ones(8, 2))
            profiler.step()
    profile = profiler.profile
    rate = profile.to_dict()["report"]["throughput"]["samples_per_s"]
    assert rate == pytest.approx(8e6 / profile.unprofiled.step_time_us, rel=0.25)
    assert rate > 1.5 * profile.step_kinds[0].samples_per_s


def test_generation_is_timed_without_the_profiler():
    model = nn.Sequential(nn.Embedding(4, 2), SlowWhileRecorded())
    with Profiler(control_steps=True) as profiler, torch.no_grad():
        for length in (16, *[1] * 16):
            model(torch.ones(1, length, dtype=torch.long))
    figures = profiler.profile.to_dict()["report"]["language_model"]
    assert figures["time_per_token_us"] == pytest.approx(
        profiler.profile.unprofiled.step_time_us, rel=0.1
    )
    assert 4000 <= figures["time_per_token_us"] < 20_000
    assert figures["tokens_per_s"] == pytest.approx(1e6 / figures["time_per_token_us"], rel=0.35)


def test_control_steps_that_are_slower_than_the_recorded_ones_are_not_believed():
    with Profiler(control_steps=True) as profiler:
        for _ in range(15):
            torch.ones(2), time.sleep(0.004 if ENGINE.running() else 0.04)
            profiler.step()
    assert not profiler.profile.unprofiled.measured
    assert profiler.profile.unprofiled.step_time_us < 30_000


@pytest.mark.filterwarnings("ignore:.*max_overhead_pct")
def test_a_sampled_runs_throughput_leaves_out_its_warm_up():
    model, pauses = nn.Linear(2, 2), iter([1.5])

    def step():
        model(torch.ones(8, 2))
        time.sleep(next(pauses, 0.01))

    with Profiler(max_overhead_pct=50) as profiler:
        run_until(profiler, step, windows=1)
    profile = profiler.profile
    rate = profile.to_dict()["report"]["throughput"]["samples_per_s"]
    assert rate == pytest.approx(8e6 / profile.unprofiled.step_time_us, rel=0.3)
    assert profile.step_kinds[0].steps == profile.summary.steps
