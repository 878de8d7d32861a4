import os
import threading
import time
from collections import Counter

import pytest
import torch
from torch import nn

from benchmarks import loads
from tests.support import (
    assert_rows_add_up,
    assert_well_formed,
    by,
    nonzero,
    read_trace,
    spans,
    torch_profiler_gpu_work,
)
from torchprof import Profiler, profile_model

pytestmark = pytest.mark.gpu


def forty_kernels():
    values = torch.zeros(1024, device="cuda")

    def run():
        for _ in range(40):
            values.add_(1)

    run()
    return run


def count_kernels(function, **options):
    with Profiler(**options) as profiler:
        function()
    return profiler.profile.summary.kernels


def placed_share(profile):
    rows = profile.rows("module", "op")
    return (
        sum(row.gpu_time_us for row in rows if row.module and row.op) / profile.summary.gpu_time_us
    )


@pytest.mark.usefixtures("real_models")
@pytest.mark.parametrize("name", ["resnet50", "gpt2"])
def test_inference_agrees_with_torch_profiler(name):
    if name == "gpt2":
        model = loads.gpt2().to(torch.bfloat16).eval()
        inputs = torch.randint(50257, (8, 512), device="cuda")
    else:
        model, inputs = loads.resnet50().half().eval(), loads.images(32).half()

    @torch.no_grad()
    def ten_iterations():
        for _ in range(10):
            model(inputs)
            torch.cuda.synchronize()

    first = profile_model(model, inputs)
    counts, gpu_us = torch_profiler_gpu_work(ten_iterations)
    after_torch_profiler = profile_model(model, inputs)

    print(first)
    for result in (first, after_torch_profiler):
        records, summary = result[0], result.profile.summary
        print(
            f"{name}: {sum(r.call_count for r in records)} events against {counts.total()}, "
            f"{summary.gpu_time_us:.0f} us against {gpu_us:.0f}, "
            f"{placed_share(result.profile):.2%} placed, notes {result.profile.quality.notes}"
        )
        ours = Counter()
        for record in records:
            ours[record.name] += record.call_count
        assert ours == counts
        assert summary.gpu_time_us == pytest.approx(gpu_us, rel=0.03)
        assert sum(record.gpu_time_us for record in records) == pytest.approx(summary.gpu_time_us)
        assert sum(record.flops or 0 for record in records) == summary.flops
        assert sum(step.gpu_time_us for step in result.profile.steps) == pytest.approx(
            summary.gpu_time_us
        )
        assert placed_share(result.profile) >= 0.99
        assert result.profile.quality.lost_records == 0
        assert_rows_add_up(result.profile)


def test_repeated_recordings_each_have_every_kernel(tmp_path):
    run = forty_kernels()
    for recording in range(20):
        time.sleep(2 if recording % 5 == 1 else 0.05)
        with Profiler() as profiler:
            run()
        assert profiler.profile.summary.kernels == 40
        assert profiler.profile.quality.notes == []
        profiler.export_chrome_trace(tmp_path / "trace.json")
        trace = read_trace(tmp_path / "trace.json")
        launches = {e["args"]["correlation"]: e["ts"] for e in spans(trace, "cuda_driver")}
        delays = [e["ts"] - launches[e["args"]["correlation"]] for e in spans(trace, "kernel")]
        assert len(delays) == 40
        assert min(delays) >= 0, (recording, sorted(delays))


def test_ranges_are_not_gpu_work():
    run = forty_kernels()
    for depth in (0, 1, 3):
        with Profiler() as profiler:
            ranges = [torch.profiler.record_function(f"range {i}") for i in range(depth)]
            for one in ranges:
                one.__enter__()
            run()
            for one in reversed(ranges):
                one.__exit__(None, None, None)
        profile = profiler.profile
        kernels = [row for row in profile.rows("kernel") if row.kernel]
        assert [row.calls for row in kernels] == [40]
        assert profile.summary.gpu_time_us == kernels[0].gpu_time_us
        totals = by(profile, "region", figure="total_gpu_time_us")
        assert [totals[f"range {i}"] for i in range(depth)] == [kernels[0].gpu_time_us] * depth
        assert_rows_add_up(profile)


def test_torch_profiler_works_after_us_and_we_after_it():
    run = forty_kernels()
    for _ in range(2):
        assert count_kernels(run) == 40
        assert torch_profiler_gpu_work(run)[0].total() == 40


def test_inside_torch_profiler_the_report_says_why_gpu_work_is_missing():
    run, profiler = forty_kernels(), Profiler()

    def nested():
        with pytest.warns(RuntimeWarning, match="torch.profiler is using CUPTI"), profiler:
            run()

    assert torch_profiler_gpu_work(nested)[0].total() == 40
    assert profiler.profile.summary.kernels is None
    assert by(profiler.profile, "op")["aten::add_"] == 40
    assert "torch.profiler" in str(profiler.profile)


def test_torch_profiler_inside_us_gets_its_kernels_and_we_keep_the_rest():
    run = forty_kernels()
    with Profiler() as profiler:
        run()
        with pytest.warns(RuntimeWarning, match="torch.profiler used CUPTI"):
            assert torch_profiler_gpu_work(run)[0].total() == 40
        run()
    assert nonzero(by(profiler.profile, "op", "kernel")).popitem()[0][0] == "aten::add_"
    assert profiler.profile.summary.kernels == 80
    assert by(profiler.profile, "op")["aten::add_"] == 120


def test_a_triton_kernel_and_a_second_stream(tmp_path):
    triton = pytest.importorskip("triton")
    from tests.gpu.triton_kernel import double_in_place

    class Doubler(nn.Module):
        def forward(self, values):
            double_in_place[(triton.cdiv(values.numel(), 1024),)](values, 1024)

    doubler, values, side = Doubler(), torch.ones(4096, device="cuda"), torch.cuda.Stream()

    def work():
        doubler(values)
        torch.cuda._sleep(20_000_000)
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)

    work()
    torch.cuda.synchronize()
    for _ in ("with the subscriber slot", "without it"):
        with Profiler() as profiler:
            work()
        profile = profiler.profile
        assert by(profile, "module", "kernel")["Doubler", "double_in_place"] == 1
        assert profile.summary.kernels == 3
        assert profile.summary.gpu_busy_us == pytest.approx(
            profile.summary.gpu_time_us / 2, rel=0.1
        )
        profile.export_chrome_trace(tmp_path / "trace.json")
        trace = read_trace(tmp_path / "trace.json")
        assert len({event["args"]["stream"] for event in spans(trace, "kernel")}) == 2
        assert_well_formed(trace)
        torch_profiler_gpu_work(work)


def test_copies_and_memsets_have_their_bytes():
    host, pinned = torch.ones(1 << 20), torch.ones(1 << 18).pin_memory()
    with Profiler() as profiler:
        device = host.cuda()
        pinned.to("cuda", non_blocking=True)
        device.clone().cpu()
    assert nonzero(by(profiler.profile, "kernel", figure="bytes_moved")) == {
        "Memcpy HtoD (Pageable -> Device)": 4 << 20,
        "Memcpy HtoD (Pinned -> Device)": 1 << 20,
        "Memcpy DtoD (Device -> Device)": 4 << 20,
        "Memcpy DtoH (Device -> Pageable)": 4 << 20,
    }
    assert profiler.profile.quality.notes == []


def test_cuda_is_not_initialised_for_us_and_may_start_in_a_recording():
    with Profiler() as profiler:
        torch.ones(8).sum()
    assert not torch.cuda.is_initialized()
    assert profiler.profile.summary.kernels == 0
    with Profiler() as profiler:
        kept = torch.zeros(1 << 20, device="cuda")
    assert profiler.profile.summary.kernels == 1
    assert profiler.profile.summary.peak_bytes == kept.nbytes


def test_nested_recordings_and_other_threads():
    run = forty_kernels()
    with Profiler() as outer:
        run()
        assert count_kernels(run) == 40
        assert outer.profile.summary.kernels == 80
        thread = threading.Thread(target=run)
        thread.start()
        thread.join()
    kernels = {
        key[0]: calls for key, calls in by(outer.profile, "thread", "kernel").items() if key[1]
    }
    assert kernels == {threading.get_native_id(): 80, thread.native_id: 40}


# Ending the subscription carelessly crashes that thread about once in 400 times.
@pytest.mark.parametrize("recordings", [30, pytest.param(1200, marks=pytest.mark.long)])
@pytest.mark.parametrize("detach", [True, False])
def test_starting_and_stopping_beside_a_launching_thread(detach, recordings):
    run, done = forty_kernels(), threading.Event()

    def keep_launching():
        while not done.is_set():
            run()

    thread = threading.Thread(target=keep_launching)
    thread.start()
    for _ in range(recordings):
        with Profiler(detach=detach) as profiler:
            run()
        mine = profiler.profile.rows("kernel", thread=threading.get_native_id())
        assert sum(row.calls for row in mine) + profiler.profile.quality.lost_records >= 40
    done.set()
    thread.join()
    torch.cuda.synchronize()


def test_forked_data_workers_neither_hang_nor_take_records():
    loader = torch.utils.data.DataLoader(torch.ones(16, 8), batch_size=2, num_workers=2)
    torch.zeros(1, device="cuda")
    with Profiler() as profiler:
        for batch in loader:
            batch.cuda()
        if not (child := os.fork()):
            profiler.stop()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    assert profiler.profile.summary.copies == 8


def test_cuda_alone_still_has_modules_in_both_directions():
    model, batch = (
        nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).cuda(),
        torch.ones(8, 64).cuda(),
    )
    with Profiler(torch_prof_activities="cuda") as profiler:
        model(batch).sum().backward()
    timed = nonzero(by(profiler.profile, "module", "phase", figure="gpu_time_us"))
    assert {(f"Sequential.{i}", phase) for i in (0, 1) for phase in ("forward", "backward")} <= set(
        timed
    )
    assert set(by(profiler.profile, "op")) == {None}


def test_a_full_trace_has_torch_profilers_launch_sizes_and_memory_events(tmp_path):
    x = torch.ones(512, 512, device="cuda")

    def details(profiler):
        with profiler:
            (x @ x).softmax(-1)
            torch.cuda.synchronize()
        profiler.export_chrome_trace(str(tmp_path / "trace.json"))
        trace = read_trace(tmp_path / "trace.json")
        keys = "grid", "block", "registers per thread", "shared memory"
        kernels = sorted(spans(trace, "kernel"), key=lambda event: event["ts"])
        memory = [e["args"] for e in trace["traceEvents"] if e["name"] == "[memory]"]
        return (
            [[event["args"][key] for key in keys] for event in kernels],
            [event["Bytes"] for event in memory if event["Device Type"] == 1],
        )

    (x @ x).softmax(-1)
    ours = details(Profiler(timeline="full"))
    assert ours[0] and ours == details(torch.profiler.profile(profile_memory=True))
