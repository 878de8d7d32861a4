import ctypes
import gc
import os
import sys
import threading
import time

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, record_function, schedule

from tests.support import (
    MIB,
    by,
    isolated,
    read_trace,
    resident_bytes,
    run_python,
    small_model,
    spans,
    threads_and_files,
)
from torchprof import Profiler, TorchProfilerConfig, TorchProfileWrapper, load

ONE = torch.ones(2, 2)


def adds(count):
    for _ in range(count):
        ONE + ONE


def matmuls(count):
    for _ in range(count):
        ONE.mm(ONE)


def calls(profiler, op):
    return by(profiler.profile, "op").get(op, 0)


@pytest.mark.parametrize("most", [1_000_000, pytest.param(5_000_000, marks=pytest.mark.long)])
@isolated
def test_memory_stays_flat_however_long_it_records(most):
    before = resident_bytes()
    for count in (most // 5, most):
        with Profiler() as profiler:
            adds(count)
            while_recording = resident_bytes()
        assert calls(profiler, "aten::add") == count
        assert max(while_recording, resident_bytes()) - before < 32 * MIB
        del profiler


def test_the_programs_error_comes_through_and_the_data_stays():
    with pytest.raises(RuntimeError, match="cannot be multiplied"), Profiler() as profiler:
        adds(3)
        small_model()(torch.ones(5, 5))
    assert calls(profiler, "aten::add") == 3
    assert by(profiler.profile, "module")["Sequential.0"] == 1
    assert profiler.profile.summary.flops == 0


@pytest.mark.long
@isolated
def test_many_short_recordings_leave_nothing():
    gc.disable()
    model, batch = small_model(), torch.ones(8, 32)
    for index in range(1000):
        if index == 100:
            size, handles = resident_bytes(), threads_and_files()
        with Profiler(timeline="full" if index % 10 == 0 else "recent") as profiler:
            model(batch)
        assert calls(profiler, "aten::addmm") == 2
    assert resident_bytes() - size < 5 * MIB
    assert threads_and_files() == handles


def test_stop_takes_every_hook_away():
    import torch._dynamo

    libtorch = ctypes.CDLL("libtorch_cpu.so")
    has_callbacks = libtorch["_ZN2at18hasGlobalCallbacksEv"]
    cpu_allocator = libtorch["_ZN3c1015GetCPUAllocatorEv"]
    has_callbacks.restype, cpu_allocator.restype = ctypes.c_bool, ctypes.c_void_p

    def hooks():
        return (
            has_callbacks(),
            cpu_allocator(),
            torch.autograd._engine_run_backward,
            torch.autograd.profiler._enable_profiler,
            torch._dynamo.convert_frame._compile,
            list(torch._dynamo.callback_handler.start_callbacks),
            torch.optim.Optimizer.profile_hook_step,
            list(sys.meta_path),
            sys.getrefcount(nn.Module._call_impl),
        )

    before = hooks()
    with Profiler(with_stack=True):
        assert hooks()[0] != before[0]
        assert hooks()[1] != before[1]
    assert hooks() == before


def test_nested_time_adds_up_and_reading_changes_nothing(tmp_path):
    with Profiler() as profiler, record_function("range"):
        for _ in range(3):
            (ONE @ ONE).relu()
    profile = profiler.profile
    table = profile.table()
    (whole,) = profile.rows(region="range")
    inside = profile.rows("op", region="range")
    children = [row for row in inside if row.op in ("aten::matmul", "aten::relu")]
    assert [row.calls for row in children] == [3, 3]
    assert whole.total_cpu_time_us >= sum(row.total_cpu_time_us for row in children)
    assert min(row.cpu_time_us for row in inside) >= 0
    assert sum(row.cpu_time_us for row in inside) == pytest.approx(whole.total_cpu_time_us)
    profile.export_chrome_trace(tmp_path / "trace.json")
    (span,) = spans(read_trace(tmp_path / "trace.json"), "user_annotation")
    assert span["dur"] == pytest.approx(whole.total_cpu_time_us)
    assert profiler.table() == profile.table() == table


def test_times_agree_with_the_systems_clock():
    with Profiler() as profiler:
        outside = time.perf_counter()
        with record_function("sleep"):
            inside = time.perf_counter()
            time.sleep(0.2)
            inside = time.perf_counter() - inside
        outside = time.perf_counter() - outside
    measured = profiler.profile.rows(region="sleep")[0].total_cpu_time_us / 1e6
    assert inside * 0.9999 <= measured <= outside * 1.0001


def test_threads_from_before_and_during_each_keep_their_counts():
    go = threading.Event()
    older = threading.Thread(target=lambda: go.wait() and adds(30))
    older.start()
    with Profiler() as profiler:
        younger = threading.Thread(target=lambda: [ONE * ONE for _ in range(50)])
        younger.start()
        go.set()
        older.join(), younger.join()
    assert by(profiler.profile, "thread", op="aten::add") == {older.native_id: 30}
    assert by(profiler.profile, "thread", op="aten::mul") == {younger.native_id: 50}


def test_any_thread_may_stop_and_hundreds_may_come_and_go():
    profiler = Profiler()
    profiler.start()
    for target in [lambda: adds(1)] * 200 + [profiler.stop]:
        thread = threading.Thread(target=target)
        thread.start()
        thread.join()
    adds(1)
    assert calls(profiler, "aten::add") == 200


def test_starts_and_stops_among_busy_threads():
    done, model = threading.Event(), small_model()

    def keep_training():
        while not done.is_set():
            with record_function("busy"):
                model(torch.ones(8, 32)).sum().backward()

    threads = [threading.Thread(target=keep_training) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        for index in range(30):
            with Profiler(with_stack=index % 2) as profiler:
                matmuls(3)
            assert by(profiler.profile, "op", thread=threading.get_native_id())["aten::mm"] == 3
    finally:
        done.set()
        for thread in threads:
            thread.join()


@pytest.mark.parametrize(
    ("outer_is_ours", "inner_is_ours"), [(True, True), (True, False), (False, True)]
)
def test_nested_recordings_each_get_their_own(outer_is_ours, inner_is_ours):
    outer, inner = (
        Profiler() if ours else torch.profiler.profile() for ours in (outer_is_ours, inner_is_ours)
    )
    with outer:
        matmuls(2)
        with inner:
            matmuls(3)
        matmuls(4)
    counts = [{e.key: e.count for e in one.key_averages()}["aten::mm"] for one in (outer, inner)]
    assert counts == [9, 3]


def test_each_recording_folds_away_what_it_did_not_ask_for():
    bare = Profiler(record_shapes=False, with_flops=False, profile_memory=False, timeline="off")
    without_ops = Profiler(torch_prof_activities=[ProfilerActivity.CUDA])
    model = small_model()
    with bare, without_ops, Profiler(with_stack=True) as full:
        model(torch.ones(8, 32)).sum().backward()
    (row,) = bare.profile.rows("shapes", op="aten::addmm")
    assert (row.shapes, row.calls, row.flops, row.bytes_allocated) == (None, 2, None, None)
    assert len(full.profile.rows("shapes", op="aten::addmm")) == 2
    assert list(by(without_ops.profile, "op")) == [None]
    assert without_ops.profile.summary.op_calls is None
    figure = {"figure": "cpu_time_us", "module": "Sequential.0"}
    assert by(without_ops.profile, "phase", **figure) == by(full.profile, "phase", **figure)


def test_recordings_may_overlap_be_read_meanwhile_and_be_entered_again():
    first, second = Profiler(), Profiler()
    first.start()
    adds(1)
    second.start()
    adds(2)
    assert calls(first, "aten::add") == 3
    with pytest.raises(RuntimeError, match="recording already"):
        first.start()
    first.stop()
    adds(4)
    second.stop()
    with first:
        adds(8), matmuls(1)
    assert (calls(first, "aten::add"), calls(second, "aten::add")) == (11, 6)
    assert calls(first, "aten::mm") == 1


def test_steps_come_from_the_strongest_source():
    model, other, batch = small_model(), small_model(), torch.ones(8, 32)
    optimizers = [torch.optim.SGD(one.parameters()) for one in (model, other)]

    def steps(loop):
        with Profiler() as profiler:
            for index in range(12):
                nn.ReLU()(batch), model(batch), other(batch)
                loop(profiler, index + 1)
        assert [step.index for step in profiler.profile.steps] == list(
            range(profiler.profile.summary.steps)
        )
        return profiler.profile.summary.steps

    def accumulate(_, count):
        for optimizer in optimizers * (count % 3 == 0):
            optimizer.step()

    assert steps(lambda *_: None) == 12
    assert steps(accumulate) == 4
    assert steps(lambda p, count: (accumulate(p, count), count % 6 == 0 and p.step())) == 2


def test_a_step_that_a_module_ends_takes_in_its_backward():
    model = small_model()
    with Profiler() as profiler:
        for _ in range(10):
            model(torch.ones(8, 32)).sum().backward()
    warm = profiler.profile.without_warmup().summary
    assert profiler.profile.summary.steps == 10 > warm.steps
    assert warm.flops == warm.steps * (49_152 + 65_536)


def test_an_optimizer_that_steps_another_ends_one_step():
    weights = [nn.Parameter(torch.ones(1))]
    inner = torch.optim.SGD(weights)
    with Profiler() as profiler:

        class Outer(torch.optim.SGD):
            def step(self):
                super().step(), inner.step(), super().step()

        outer = Outer(weights)
        outer.step(), outer.step()
    assert profiler.profile.summary.steps == 2


def test_warm_up_is_the_first_step_and_the_slow_ones_after_it():
    def warm(slow_steps):
        with Profiler() as profiler:
            for step in range(12):
                time.sleep(0.08 if step < slow_steps else 0.02)
                adds(1)
                profiler.step()
        profile = profiler.profile.without_warmup()
        assert by(profile, "op")["aten::add"] == profile.summary.steps == len(profile.steps)
        assert profile.without_warmup().summary == profile.summary
        return profile.steps[0].index

    assert warm(0) in (1, 2)  # 2 only if the machine stalled
    assert warm(4) == 4


@pytest.mark.parametrize(("steps", "recorded", "cycles"), [(20, 12, 4), (18, 10, 4), (17, 9, 3)])
def test_every_cycle_of_a_schedule_counts(steps, recorded, cycles, tmp_path):
    plan = schedule(wait=1, warmup=1, active=3)
    with Profiler(schedule=plan, on_trace_ready_path=tmp_path / "traces") as profiler:
        for _ in range(steps):
            adds(1)
            profiler.step()
    profile = profiler.profile
    assert calls(profiler, "aten::add") == profile.summary.recorded_steps == recorded
    assert profile.summary.steps == steps
    assert [step.index for step in profile.steps] == [i for i in range(steps) if i % 5 >= 2]
    traces = sorted((tmp_path / "traces").glob(f"*_{os.getpid()}.*.pt.trace.json"))
    counts = [len(spans(read_trace(path), "cpu_op")) for path in traces]
    assert (len(counts), sum(counts), counts[:3]) == (cycles, recorded, [3, 3, 3])
    profile.export_chrome_trace(tmp_path / "all.json")
    assert [e["name"] for e in spans(read_trace(tmp_path / "all.json"), "cpu_op")] == [
        "aten::add"
    ] * recorded


@isolated
def test_a_schedule_that_never_becomes_active_says_so():
    with (
        pytest.warns(RuntimeWarning, match="nothing was recorded"),
        Profiler(schedule=schedule(wait=5, warmup=1, active=1)) as profiler,
    ):
        adds(1)
        profiler.step()
    assert (profiler.profile.summary.steps, profiler.profile.summary.op_calls) == (1, 0)
    assert "nothing was recorded" in str(profiler.profile)


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
def test_data_loader_workers_are_a_wait_and_write_nothing(method, tmp_path):
    (tmp_path / "train.py").write_text(f"""
import time, torch, torchprof

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    @torchprof.profile_function
    def __getitem__(self, index):
        time.sleep(0.05)
        return torch.ones(4) * index

if __name__ == "__main__":
    with torchprof.Profiler(output="{{pid}}.tprof"):
        options = dict(num_workers=2, multiprocessing_context="{method}")
        for batch in torch.utils.data.DataLoader(Slow(), **options):
            batch + batch
""")
    result = run_python(tmp_path / "train.py", cwd=tmp_path)
    (path,) = tmp_path.glob("*.tprof")
    profile = load(path)
    assert by(profile, "op")["aten::add"] == 8
    assert "aten::mul" not in by(profile, "op")
    assert by(profile, "phase", figure="cpu_time_us")["data"] > 150_000
    assert any("workers were not recorded" in note for note in profile.quality.notes)
    # Python itself may warn of a leaked semaphore here, from a folder that has the name in it.
    assert "torchprof" not in result.stderr.replace(sys.base_prefix, "")


def test_output_is_saved_at_exit_and_ranks_never_share_it(tmp_path):
    code = "import torch, torchprof; torchprof.Profiler(output='a/b.tprof').start(); torch.ones(1)"
    run_python(code, cwd=tmp_path, RANK="3", WORLD_SIZE="4")
    assert by(load(tmp_path / "a" / "b.rank3.tprof"), "rank", op="aten::ones") == {3: 1}


def test_an_unwritable_output_warns_and_keeps_the_profile(tmp_path):
    (tmp_path / "file").touch()
    with (
        pytest.warns(RuntimeWarning, match="not saved"),
        Profiler(output=tmp_path / "file" / "x") as profiler,
    ):
        adds(1)
    assert calls(profiler, "aten::add") == 1


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"with_stacks": True}, TypeError, "with_stack,"),
        ({"timeline": "all"}, ValueError, "'recent'"),
        ({"torch_prof_activities": ["gpu"]}, ValueError, "'cuda'"),
        ({"torch_prof_activities": []}, ValueError, "'cpu'"),
        ({"schedule": 3}, TypeError, "torch.profiler.schedule"),
        ({"record_shapes": "no"}, TypeError, "True or False"),
        ({"output": 3}, TypeError, "path"),
        ({"config": {}}, TypeError, "TorchProfilerConfig"),
    ],
)
def test_a_wrong_option_names_what_is_accepted(options, error, words):
    with pytest.raises(error, match=words):
        Profiler(**options)


def test_the_wrapper_writes_its_files_once(tmp_path, monkeypatch):
    wrapper = TorchProfileWrapper(TorchProfilerConfig(name="run"), record_shapes=False)
    assert (wrapper.enabled, wrapper.initialized, wrapper.finalized) == (True, False, False)
    with wrapper:
        adds(2)
        wrapper.step()
    wrapper.finalize(tmp_path)
    assert "aten::add" in (tmp_path / "run" / "cpu_time.txt").read_text()
    assert len(spans(read_trace(tmp_path / "run" / "trace.json"), "cpu_op")) == 2
    (tmp_path / "run" / "gpu_time.txt").unlink()
    wrapper.finalize(tmp_path)
    assert wrapper.finalized
    assert not (tmp_path / "run" / "gpu_time.txt").exists()
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    assert wrapper.output_dir(tmp_path) == tmp_path / "run" / "rank_1"

    wrapper = TorchProfileWrapper(name="off")
    wrapper.enabled = False
    with wrapper:
        adds(1)
    wrapper.finalize(tmp_path)
    assert not (tmp_path / "off").exists()
    assert calls(wrapper, "aten::add") == 0
