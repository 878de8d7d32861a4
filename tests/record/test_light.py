"""What is known of every step: its phases, memory and Python, and why it was slow."""

import contextlib
import copy
import ctypes
import gc
import mmap
import re
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.stress import stacks
from tests.support import MIB, isolated, resident_bytes, run_python, threads_and_files
from torchprof import Profiler, load
from torchprof.analysis.findings import review
from torchprof.record.light import hangs, sampler
from torchprof.record.policies.aiming import foresee
from torchprof.record.policies.budget import Budget
from torchprof.record.recorder import Mode

pytestmark = pytest.mark.filterwarnings("ignore:.*max_overhead_pct cannot")
every_mode = pytest.mark.parametrize("limit", [None, 5], ids=["always", "sampled"])


def spin(seconds):
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        pass


def nap(seconds):
    time.sleep(seconds)


class Loop:
    closure = None

    def __init__(self):
        self.model = nn.Sequential(nn.Linear(4, 4))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.0)

    def step(self):
        self.model(torch.ones(4)).sum().backward()
        self.optimizer.step(self.closure)

    def run(self, steps, before_step, **options):
        with Profiler(**options) as profiler:
            for index in range(steps):
                before_step(index)
                self.step()
        return profiler.profile


def finding(profile, name):
    return next((one for one in profile.findings if one.id == name), None)


def words(profile):
    return " ".join(str(profile).split())


@every_mode
def test_every_step_has_its_phases_and_its_resident_size(limit, tmp_path):
    loop, took, sizes = Loop(), {"data": [], "forward": [], "backward": [], "optimizer": []}, []

    def timed(phase, seconds):
        began = time.perf_counter()
        time.sleep(seconds)
        took[phase].append(1e6 * (time.perf_counter() - began))

    loop.model.register_forward_hook(lambda *_: timed("forward", 0.002))
    loop.model[0].bias.register_hook(lambda _: timed("backward", 0.004))
    loop.closure = lambda: timed("optimizer", 0.006)
    with Profiler(max_overhead_pct=limit) as profiler:
        for _ in DataLoader(range(24), collate_fn=lambda _: timed("data", 0.008)):
            loop.step()
            sizes.append(resident_bytes())
    profiler.profile.save(tmp_path / "a.tprof")
    steps = load(tmp_path / "a.tprof").steps[1:]
    for phase, times in took.items():
        more = [step.phase_times_us[phase] - times[step.index] for step in steps]
        assert min(more) >= 0 and np.percentile(more, 25) < 1500
    assert all(sum(s.phase_times_us.values()) == pytest.approx(s.wall_time_us) for s in steps)
    assert np.median([abs(step.resident_bytes - sizes[step.index]) for step in steps]) < MIB
    assert profiler.profile.summary.peak_resident_bytes >= max(s.resident_bytes for s in steps)
    assert {step.gpu_span_us for step in steps} == {None}


def test_functions_have_their_time_by_their_own_clock_and_the_costliest_is_a_finding():
    took = {spin: 0, nap: 0}

    def work(_):
        for function, seconds in ((spin, 0.014), (nap, 0.005)):
            began = time.perf_counter()
            function(seconds)
            took[function] += 1e6 * (time.perf_counter() - began)

    profile = Loop().run(70, work)
    functions = {one.name.rpartition(".")[2]: one for one in profile.functions}
    for function, time_us in took.items():
        one = functions[function.__name__]
        assert (one.file, one.line) == (__file__, function.__code__.co_firstlineno)
        assert one.self_time_us == pytest.approx(time_us, abs=0.12 * sum(took.values()))
    assert functions["work"].total_time_us == pytest.approx(sum(took.values()), rel=0.12)
    assert finding(profile, "slow-function").message.startswith("spin takes")
    listed = {one["name"]: one for one in profile.to_dict()["report"]["python"]["functions"]}
    assert "spin (outside, running)" in str(profile) and "nap (outside, " in str(profile)
    assert listed["nap"]["by_state_us"]["sleeping"] == pytest.approx(5000, rel=0.5)
    (model,) = (line for line in str(profile).splitlines() if line.startswith("Sequential"))
    assert float(model.partition("%")[0].split()[-1]) < 25  # of the step


@pytest.mark.parametrize("limit", [None, 50], ids=["always", "sampled"])
@isolated
def test_a_seldom_function_saves_of_the_mean_step_and_not_of_the_typical_one(limit):
    sampler.CPU_SHARE, took_us = 0.05, []
    Budget.affords_window = lambda *_: False  # so that the first window is the only one

    def work(index):
        nap(0.004 * (index > 3))  # on a busy machine, slow first steps would count as warm-up
        if index == 90:
            began = time.perf_counter()
            spin(2)
            took_us.append(1e6 * (time.perf_counter() - began))

    profile = Loop().run(100, work, max_overhead_pct=limit)
    found, checks = finding(profile, "slow-function"), review(profile._snapshot)
    assert re.match(r"spin takes .* a step on average,", found.message)
    assert found.expected_us == pytest.approx(took_us[0] / 100, rel=0.25)
    all_us = sum(step.wall_time_us for step in profile.steps[1:])
    assert checks.share(found) == pytest.approx(took_us[0] / all_us, abs=0.12)
    assert not checks.plan


@pytest.mark.parametrize("in_window", [False, True])
@isolated
def test_a_seldom_wait_for_data_counts_as_it_does_in_all_steps(in_window):
    Budget.affords_window = lambda *_: False  # so that the first window is the only one
    loop, waits_us = Loop(), []

    def fetch(batch):
        recording = profiler._session.mode is Mode.RECORD
        if not waits_us and (recording if in_window else batch == [90]):
            began = time.perf_counter()
            time.sleep(1)
            waits_us.append(1e6 * (time.perf_counter() - began))

    with Profiler(max_overhead_pct=50) as profiler:
        for index, _ in enumerate(DataLoader(range(100), collate_fn=fetch)):
            loop.step()
            nap(0.004 * (index > 3))  # as above
    profile = profiler.profile
    assert finding(profile, "data-loading").saves_us == pytest.approx(waits_us[0] / 100, rel=0.25)
    assert ("more than their share of slow steps" in words(profile)) or not in_window
    assert re.search(r"more (loading data|in the phase data|in .*DataLoader.*data)", words(profile))


def test_a_function_that_collects_garbage_is_told_so():
    def clear_caches(_):
        gc.collect()

    message = finding(Loop().run(5, clear_caches), "slow-function").message
    assert "clear_caches takes" in message and message.endswith("mostly collects garbage.")


def test_time_in_operators_is_no_functions():
    matrix = torch.randn(600, 600)

    def multiply(_):
        matrix @ matrix

    profile = Loop().run(40, multiply)
    own_us = sum(one.total_time_us for one in profile.functions if one.name.endswith("multiply"))
    assert own_us < 0.2 * profile.rows(op="aten::mm")[0].cpu_time_us
    assert not finding(profile, "slow-function")


def test_waiting_for_the_gil_is_told_from_sleeping_and_names_who_has_it():
    done = threading.Event()

    def hog():
        while not done.is_set():
            spin(0.01)

    def yield_often(_):
        for _ in range(12):
            time.sleep(0)

    thread = threading.Thread(target=hog)
    thread.start()
    try:
        profile = Loop().run(16, yield_often)
    finally:
        done.set()
        thread.join()
    found = profile.to_dict()["report"]["python"]["functions"]
    states = next(one for one in found if one["name"].endswith("yield_often"))["by_state_us"]
    assert states["gil"] > 2 * states.get("sleeping", 0)
    assert "spin" in [one.name for one in profile.functions[:2]]


def test_without_sampling_there_are_no_functions_and_nothing_is_left_behind():
    Loop().run(2, lambda _: None)
    before = threads_and_files()
    profile = Loop().run(3, lambda _: nap(0.01), sample_python=False)
    assert profile.functions is None and profile.steps[1].phase_times_us["other"] >= 10_000
    assert review(profile._snapshot).not_checked["slow-function"] == "no Python samples"
    assert Loop().run(3, lambda _: nap(0.01)).functions and threads_and_files() == before


def test_stalls_between_windows_have_their_causes(tmp_path):
    class SlowFile:
        def write(self, _):
            time.sleep(0.05)

        def flush(self):
            pass

    def write_metrics():
        time.sleep(0.5)

    def collect():
        with contextlib.ExitStack() as undo:
            gc.callbacks.append(slow := lambda phase, _: phase == "start" and time.sleep(0.4))
            undo.callback(gc.callbacks.remove, slow)
            gc.collect(0)

    stalls = {60: write_metrics, 80: collect, 100: lambda: torch.save(torch.ones(1), SlowFile())}
    profile = Loop().run(120, lambda i: stalls.get(i, lambda: nap(0.004))(), max_overhead_pct=1)
    slow = {step["index"]: step for step in profile.to_dict()["slow_steps"]}
    assert not slow[60]["recorded"] and slow[60]["function"].endswith("write_metrics")
    assert (
        slow[60]["causes"][0]["state"] == "sleeping" and slow[60]["phases"][0]["phase"] == "other"
    )
    assert slow[80]["gc_time_us"] >= 400_000 and not slow[80]["causes"]
    for cause in ("write_metrics (test_light.py", "collecting garbage", "before step 100."):
        assert cause in words(profile)
    profile.export_html(tmp_path / "a.html")


def test_slow_steps_that_recur_are_foreseen():
    noise = [(7, 30), (133, 25), (290, 40)]
    assert foresee([(100, 900), (200, 800), (300, 950), *noise], 301, []) == (400, 100)
    assert foresee([(100, 900), (200, 800), (300, 950)], 401, []) == (500, 100)
    assert foresee([(100, 900), (200, 800), (300, 950)], 900, []) is None  # they have stopped
    assert foresee([(100, 900), (200, 800), (300, 950)], 301, [50]) is None
    assert foresee([(100, 900), (200, 800), (310, 950), *noise], 311, []) is None


def test_a_window_is_aimed_at_one_and_stays_out_of_the_means(monkeypatch):
    monkeypatch.setattr(sampler, "CPU_SHARE", 0.02)  # or a slow machine leaves a stall one sample
    loop, values = Loop(), torch.ones(1)

    def work(index):
        nap(0.002)
        if index % 100 == 99:
            with torch.autograd.profiler.record_function("stall"):
                nap(0.15)
            values.neg()

    # On a busy machine the first window costs more, and it takes longer to pay for another.
    with Profiler(max_overhead_pct=6) as profiler:
        for index in range(5000):
            work(index)
            loop.step()
            if index % 100 == 50 and profiler._session.policy._periods:
                break
    profile = profiler.profile
    recorded = [
        s for s in profile.to_dict()["slow_steps"] if s["recorded"] and s["index"] % 100 == 99
    ]
    assert recorded and recorded[0]["function"] == "nap"
    in_sums = [index for index in profile._snapshot.steps["index"] if index % 100 == 99]
    assert len(in_sums) < len(recorded)


def test_a_servers_idle_time_pays_for_no_window():
    model = nn.Linear(4, 4)
    with Profiler(max_overhead_pct=10) as profiler, torch.no_grad():
        for _ in range(100):
            model(torch.ones(4))
            time.sleep(0.01)
    account = profiler.profile._snapshot.sampling
    assert account.windows <= 2 and account.wall_ns < 1e3 * profiler.profile.run_time_us["idle"] / 2


def give_back_free_memory():
    """Or a leak would use the heap's free pages, and those of earlier tests' garbage."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def keep(kept, value):
    """Slowly, since steps that follow each other closely share a reading of the resident size."""
    kept.append(value)
    time.sleep(0.02)


@every_mode
@isolated
def test_a_leak_that_no_operator_makes_is_found(limit):
    give_back_free_memory()
    kept = []
    profile = Loop().run(40, lambda _: keep(kept, np.ones(MIB // 2)), max_overhead_pct=limit)
    message = finding(profile, "memory-growth").message
    assert float(message.partition("grows by ")[2].partition(" MiB")[0]) == pytest.approx(
        4, rel=0.1
    )


@isolated
def test_deep_copies_leak_but_a_mapped_file_does_not(tmp_path):
    give_back_free_memory()
    weights, kept = {"weight": torch.ones(MIB)}, []
    assert finding(Loop().run(30, lambda _: keep(kept, copy.deepcopy(weights))), "memory-growth")
    with (tmp_path / "data").open("w+b") as file:
        file.truncate(120 * MIB)
        data = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8).reshape(30, -1)
    profile = Loop().run(30, lambda index: data[index].max())
    assert profile.steps[-1].resident_bytes - profile.steps[0].resident_bytes > 100 * MIB
    assert not finding(profile, "memory-growth")


def test_running_out_of_memory_between_windows_is_reported_once(capsys, tmp_path):
    loop = Loop()

    def fill(index):
        nap(0.002)
        if index == 80:
            loop.model[0].register_forward_hook(lambda *_: torch.empty(1 << 60, dtype=torch.uint8))

    with pytest.raises(RuntimeError, match="allocate"):
        loop.run(90, fill, max_overhead_pct=0.01, output=tmp_path / "a.tprof")
    oom = load(tmp_path / "a.tprof").oom
    assert (oom.requested_bytes, oom.module, oom.phase) == (1 << 60, "Sequential.0", "forward")
    assert capsys.readouterr().err.count("Out of memory on cpu") == 1
    with pytest.raises(RuntimeError), Profiler(max_overhead_pct=1) as profiler:
        torch.empty(1 << 59, dtype=torch.uint8)
    assert profiler.profile.oom.requested_bytes == 1 << 59
    assert any(f"memory ran out at {__file__}" in note for note in profiler.profile.quality.notes)


@every_mode
def test_a_hang_is_saved_and_told_once_and_the_job_goes_on(limit, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(hangs, "SHORTEST_S", 0.3)
    path, saved = tmp_path / "a.tprof", []

    def wait_for_ever(index):
        while index == 20 and not path.exists():
            time.sleep(0.01)
        if index == 20:
            time.sleep(0.3)
            saved.append(load(path))

    profile = Loop().run(25, wait_for_ever, output=path, max_overhead_pct=limit)
    (hang,) = saved[0].to_dict()["report"]["hang"]["ranks"]
    assert hang["function"].endswith("wait_for_ever") and (hang["steps"], hang["went_on"]) == (
        20,
        False,
    )
    assert hang["threads"][0][0] == "MainThread" and hang["stuck_time_us"] > 300_000
    told = " ".join(capsys.readouterr().err.split())
    assert told.count("seems to hang") == 1 and "wait_for_ever" in told and "a.tprof" in told
    assert profile.summary.steps == 25 and "It went on." in words(profile)


def test_a_server_that_waits_for_work_does_not_hang(monkeypatch):
    monkeypatch.setattr(hangs, "SHORTEST_S", 0.1)
    model = nn.Linear(4, 4)
    with Profiler() as profiler, torch.no_grad():
        [model(torch.ones(4)) for _ in range(5)]
        time.sleep(0.6)
    assert profiler.profile.to_dict()["report"]["hang"] is None


@isolated
def test_a_hang_that_keeps_the_gil_still_leaves_its_stack(capfd):
    hangs.SHORTEST_S = 0.2

    def keep_the_gil(index):
        if index == 5:
            ctypes.PyDLL(None).usleep(1_500_000)

    Loop().run(7, keep_the_gil)
    told = capfd.readouterr().err
    assert told.count("keeps the GIL") == 1 and f"keep_the_gil ({__file__}:" in told


def test_a_folder_of_ranks_names_the_one_that_is_somewhere_else(tmp_path):
    code = """
        import os, time, torch, torch.distributed as dist
        import torchprof, torchprof.record.light.hangs as hangs
        from torchprof import Profiler
        hangs.SHORTEST_S = 0.5
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        rank = next((rank for rank in (1, 2) if os.fork() == 0), 0)
        store = "file://" + os.path.abspath("store")
        dist.init_process_group("gloo", store, rank=rank, world_size=3)
        def read_shard():
            while len(os.listdir("ranks")) < 3 or any(n[0] == "." for n in os.listdir("ranks")):
                time.sleep(0.01)
            os.system("cp -r ranks hung")
        profiler = Profiler(output="ranks/a.tprof")
        profiler.start()
        for step in range(8):
            if (rank, step) == (1, 6):
                read_shard()
            model(torch.ones(4)).sum().backward()
            dist.all_reduce(model.bias.grad)
            optimizer.step()
        dist.barrier()
        os._exit(0)
    """
    (tmp_path / "ranks").mkdir()
    run_python(code, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")
    profile = load(tmp_path / "hung")
    assert profile.to_dict()["report"]["hang"]["ranks_elsewhere"] == [1]
    assert "Rank 1 is somewhere else than the others: in read_shard" in words(profile)
    assert "Ranks 0, 2 hang in the collective all_reduce" in words(profile)


@isolated
def test_the_sampler_reads_stacks_right_and_survives_their_death():
    stacks.agrees_with_python()
    stacks.survive(1)
