import functools
import itertools
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from benchmarks import faults
from benchmarks.faults import CPU_WORKLOADS, GPU_WORKLOADS, MODEL_WORKLOADS, Workload
from tests.support import MIB, ROOT, by
from torchprof import Profile, Profiler, load
from torchprof.analysis.findings import review
from torchprof.analysis.functions import is_library

SAVED = ROOT / "tests/data/findings"


@functools.cache
def faulty_profile(name):
    return (
        CPU_WORKLOADS[name].record(False)
        if name in CPU_WORKLOADS
        else load(SAVED / f"{name}.tprof")
    )


def found(profile, name):
    return next((finding for finding in profile.findings if finding.id == name), None)


def recorded(step, steps=6):
    return Workload(lambda _: step, steps).record(False)


def source_line(finding):
    path, _, number = finding.where.partition(" in ")[0].rpartition(":")
    return Path(path).read_text().splitlines()[int(number) - 1]


@pytest.mark.parametrize("name", [*CPU_WORKLOADS, *GPU_WORKLOADS, *MODEL_WORKLOADS])
def test_each_fires_on_the_faulty_workload_and_is_silent_on_the_fixed(name):
    finding = found(faulty_profile(name), name)
    assert finding.where
    assert finding.saves_us or finding.saves_bytes
    fixed = (
        CPU_WORKLOADS[name].record(True)
        if name in CPU_WORKLOADS
        else load(SAVED / f"{name}-fixed.tprof")
    )
    assert name in review(fixed._snapshot).passed


def test_compiling_is_expected_to_leave_little_more_than_the_products():
    profile = faulty_profile("uncompiled")
    steady = profile.without_warmup()
    products_us = sum(row.gpu_time_us for row in steady.rows(op="aten::addmm"))
    after_us = profile.unprofiled.step_time_us - found(profile, "uncompiled").expected_us
    assert products_us / steady.summary.steps < after_us < profile.unprofiled.step_time_us / 2


def test_a_weight_that_is_trained_has_to_be_cast():
    layer, batch = nn.Linear(1024, 1024), torch.randn(2, 1024)
    step = torch.autocast("cpu")(lambda: layer(batch).sum().backward())
    assert not found(recorded(step), "repeated-cast")


def test_ceilings_in_bytes_follow_from_the_tensors():
    # A block saves two tensors of 1 MiB; the first one's input was there before.
    assert found(faulty_profile("unused-autograd"), "unused-autograd").saves_bytes == 32 * MIB
    assert found(faulty_profile("activation-peak"), "activation-peak").saves_bytes == (31 - 2) * MIB
    assert found(faulty_profile("memory-growth"), "memory-growth").saves_bytes == 10 * MIB
    scores = 4 * 1024 * 1024 * 4
    assert found(faulty_profile("slow-attention"), "slow-attention").saves_bytes // scores == 2


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("data-loading", "next(batches)", "SlowSamples, with num_workers=0"),
        ("memory-growth", "output = model(batch)", "1.00 MiB a step"),
        ("unfused-optimizer", "optimizer.step()", "fused=True"),
        ("slow-attention", ".softmax(-1)", "1 x 4 x 1,024 x 1,024"),
        ("unused-autograd", "model(batch)", "no_grad"),
    ],
)
def test_a_finding_names_its_line_without_stacks(name, code, words):
    finding = found(faulty_profile(name), name)
    assert code in source_line(finding)
    assert words in finding.message + finding.fix


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("host-sync", "aten::item"),
        ("launch-bound", "200 kernels"),
        ("no-tensor-cores", "numerics change"),
        ("unfused-pointwise", "8 elementwise kernels"),
        ("pageable-copy", "64.0 MiB a step"),
        ("misaligned-shape", "Pad 50,257 to 50,304"),
        ("allocator-churn", "empty_cache"),
    ],
)
def test_the_gpus_findings_give_their_evidence(name, words):
    finding = found(faulty_profile(name), name)
    assert words in finding.message + finding.fix
    assert "plants.py:" in finding.where  # what the workloads' file was called in the fixtures


def test_a_cpu_run_gets_no_gpu_advice_and_lacking_data_is_not_passing():
    with Profiler(profile_memory=False, record_shapes=False) as profiler:
        faults.slow_attention(False)()
    result = review(profiler.profile._snapshot)
    assert not {*GPU_WORKLOADS} & {*result.passed, *result.not_checked}
    assert result.not_checked["slow-attention"] == "no shapes"
    assert result.not_checked["unused-autograd"] == "no memory events"
    with Profiler() as profiler:
        pass
    assert review(profiler.profile._snapshot).passed == []


def test_activations_far_from_the_capacity_are_no_finding():
    assert not found(Workload(faults.activation_peak, 3).record(False), "activation-peak")


def test_a_recompile_shows_its_guard_and_the_default_second_compile_is_none():
    assert "compiled 6 times" in found(faulty_profile("recompile"), "recompile").message
    assert "expected 12, actual 13" in found(faulty_profile("recompile"), "recompile").message
    torch._dynamo.reset()
    double, lengths = torch.compile(lambda x: x * 2, backend="eager"), iter([8, 8, 8, 8, 9, 10])
    profile = recorded(lambda: double(torch.ones(next(lengths))))
    assert by(profile.without_warmup(), "phase", figure="cpu_time_us")["compile"] > 0
    assert not found(profile, "recompile")


def test_reaching_the_recompile_limit_in_the_warm_up_is_reported():
    with torch._dynamo.config.patch(recompile_limit=2):
        finding = found(Workload(faults.recompile, 16).record(False).without_warmup(), "recompile")
    assert "compiled 2 times, reached the limit" in finding.message
    assert finding.saves_us is None


def test_a_cache_that_goes_with_its_generation_is_no_leak():
    def generate(profiler):
        cache = torch.ones(0)
        for _ in range(12):
            cache = torch.cat([cache, torch.ones(MIB // 4)])
            profiler.step()
        return cache

    with Profiler() as freed:
        generate(freed)
    with Profiler() as kept:
        _cache = generate(kept)
    assert not found(freed.profile, "memory-growth")
    assert "torch.cat" in source_line(found(kept.profile, "memory-growth"))


def test_a_leak_counts_though_the_end_of_the_program_frees_it():
    with Profiler() as profiler:
        step = faults.memory_growth(False)
        for _ in range(10):
            step()
            profiler.step()
        del step
    assert found(profiler.profile, "memory-growth").where.endswith(" in Linear")


@pytest.mark.filterwarnings("ignore:.*too short to pay")
def test_sampling_on_the_cpu_does_not_pass_for_a_check_on_leaks():
    step = faults.memory_growth(False)
    with Profiler(max_overhead_pct=50) as profiler:
        for _ in range(60):
            step()
            profiler.step()
    # The resident size shows it, unless the heap had enough free memory.
    result = review(profiler.profile._snapshot)
    assert "memory-growth" in result.not_checked or found(profiler.profile, "memory-growth")


def test_a_frozen_model_saves_nothing_for_backward():
    model, batch = faults.blocks()
    model.requires_grad_(False)
    assert not recorded(lambda: model(batch), 3).findings


def test_the_fallback_of_attention_names_the_argument():
    query = torch.randn(1, 4, 512, 32)
    attend = functional.scaled_dot_product_attention
    finding = found(
        recorded(lambda: attend(query, query, query, dropout_p=0.1), 3), "slow-attention"
    )
    assert "dropout_p" in finding.fix


def test_foreach_is_not_unfused_though_it_loops_on_the_cpu():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(30)))
    model(torch.ones(4)).sum().backward()
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    assert not found(recorded(lambda: optimizer.step()), "unfused-optimizer")


def test_slow_starts_of_epochs_are_told_from_slow_batches():
    loader = DataLoader(
        range(3),
        num_workers=1,
        worker_init_fn=lambda _: time.sleep(0.2),
        multiprocessing_context="fork",
    )
    batches = itertools.chain.from_iterable(itertools.repeat(loader, 2))
    finding = found(recorded(lambda: next(batches)), "data-loading")
    assert "first batch of each epoch" in finding.message
    assert finding.fix == "Try persistent_workers=True."


@pytest.mark.parametrize("name", ["data-loading", "unfused-optimizer", "slow-attention"])
def test_findings_in_a_trace_of_torch_profilers(name, tmp_path):
    step = CPU_WORKLOADS[name].build(False)
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=2, repeat=1)
    with torch.profiler.profile(record_shapes=True, schedule=schedule) as theirs:
        for _ in range(3):
            step()
            theirs.step()
    theirs.export_chrome_trace(str(tmp_path / "trace.json"))
    assert found(load(tmp_path / "trace.json"), name)


def test_a_program_that_replays_graphs_is_not_told_to_try_them():
    snapshot = faulty_profile("launch-bound")._snapshot
    assert "reduce-overhead" in found(Profile(snapshot), "launch-bound").fix
    strings = [text.replace("cuLaunchKernel", "cuGraphLaunch") for text in snapshot.strings]
    finding = found(Profile(replace(snapshot, strings=tuple(strings))), "launch-bound")
    assert "already" in finding.fix and "reduce-overhead" not in finding.fix


def test_what_inductor_generates_is_no_function_of_the_programs():
    assert is_library("/cache/57/c57b7cnfdvl2q4xc4vfoxyzr2jgetgs4tpfrzzzbuztyysq7q4t7.py")
    assert not is_library("/project/collate.py")
