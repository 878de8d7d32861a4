import itertools
import os
import threading
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.api.sampled import SECOND, advance, run_until
from tests.cuda.standin import StandIn
from tests.support import assert_rows_add_up, by, isolated, nonzero, run_python, small_model
from torchprof import Profiler, _core, load, profile_model
from torchprof.analysis.slow_steps import slow_steps
from torchprof.analysis.summary import sampling_overhead_pct
from torchprof.record import cycles, problems
from torchprof.record.engine import ENGINE
from torchprof.record.policies import budget, sampling
from torchprof.record.recording import Recording

pytestmark = pytest.mark.filterwarnings("ignore:.*too short to pay")


@pytest.fixture(autouse=True)
def _warns_anew(monkeypatch):
    monkeypatch.setattr(problems, "_warned", set())


def add_once(values=torch.zeros(4)):  # noqa: B008
    values.add_(1)


def simulate(profiler, steps, seconds=lambda index: 100, step=add_once):
    """Steps so long that the machine's own noise is nothing beside them."""
    for index in range(steps):
        step()
        advance(profiler, seconds(index))
        profiler.step()


@pytest.mark.parametrize("source", ["step", "optimizer", "module"])
def test_windows_hold_whole_steps_with_exact_figures(source):
    model, batch = small_model(), torch.randn(8, 32)
    optimizer, calls = torch.optim.Adam(model.parameters()), itertools.count()

    def step():
        next(calls)
        optimizer.zero_grad()
        nn.MSELoss()(model(batch), batch[:, :16]).backward()
        if source != "module":
            optimizer.step()

    with Profiler(max_overhead_pct=1) as profiler:
        run_until(profiler, step, 3, call_step=source == "step")
        assert not ENGINE.running()
    profile = profiler.profile
    summary, recorded = profile.summary, profile.summary.recorded_steps
    assert 3 <= recorded < summary.steps == next(calls)
    first, second = 2 * 8 * 32 * 64, 2 * 8 * 64 * 16
    assert nonzero(by(profile, "module", "phase", figure="flops")) == {
        ("Sequential.0", "forward"): recorded * first,
        ("Sequential.0", "backward"): recorded * first,
        ("Sequential.2", "forward"): recorded * second,
        ("Sequential.2", "backward"): recorded * 2 * second,
    }
    assert [step.index for step in profile.steps] == list(range(summary.steps))
    assert all(step.wall_time_us > 0 for step in profile.steps)
    assert sum(step.live_bytes is not None for step in profile.steps) == recorded
    assert len(profile._snapshot.steps) == recorded
    held, weights = by(profile, "memory_kind", figure="bytes_at_peak"), 4 * (33 * 64 + 65 * 16)
    assert held["parameters"] == weights
    assert held.get("optimizer state", 0) == (2 * weights + 4 * 4) * (source != "module")
    assert_rows_add_up(profile)


def test_windows_are_spaced_by_their_cost(monkeypatch, tmp_path):
    """Steps of 100 s take 150 when recorded, and a window takes 300 s to start."""
    profiler, start = Profiler(max_overhead_pct=1), Recording.__init__

    def slow_start(*args, **kwargs):
        advance(profiler, 300)
        start(*args, **kwargs)

    monkeypatch.setattr(Recording, "__init__", slow_start)
    monkeypatch.setattr(sampling, "REVIEW_NS", 10_000 * SECOND)
    monkeypatch.setattr(budget, "LATER_START_NS", 300 * SECOND)
    with profiler:
        simulate(profiler, 10_000, lambda _: 150 if ENGINE.running() else 100)
    account = profiler.profile._snapshot.sampling
    lost = account.wall_ns / SECOND - 100 * 10_000
    assert 0.4 < 100 * lost / (account.wall_ns / SECOND) <= 1
    assert sum(account.costs_ns.values()) / SECOND == pytest.approx(lost, rel=0.01)
    assert lost == pytest.approx(account.windows * (300 + 4 * 50), rel=0.01)
    profiler.profile.save(tmp_path / "a.tprof")
    loaded = load(tmp_path / "a.tprof")
    assert sampling_overhead_pct(loaded._snapshot) == pytest.approx(
        100 * lost / (1e6 + lost), rel=0.01
    )
    assert (loaded.steps, loaded.summary) == (profiler.profile.steps, profiler.profile.summary)


@pytest.mark.parametrize("kept", [0, 1])
@pytest.mark.filterwarnings("ignore:.*(max_overhead_pct cannot|no window held)")
def test_windows_that_yield_nothing_are_not_tried_for_ever(kept, monkeypatch):
    """Each takes 10,000 s, of which 1% of the run's 500 steps of 100 s pays for none."""
    profiler, start, keep = (
        Profiler(max_overhead_pct=1),
        Recording.__init__,
        sampling.Sampling._keep,
    )

    def slow_start(*args, **kwargs):
        advance(profiler, 10_000)
        start(*args, **kwargs)

    monkeypatch.setattr(Recording, "__init__", slow_start)
    monkeypatch.setattr(budget, "LATER_START_NS", 10_000 * SECOND)
    monkeypatch.setattr(
        sampling.Sampling, "_keep", lambda *all: all[0]._windows_kept < kept and keep(*all)
    )
    with profiler:
        for index in range(500):
            add_once()
            advance(profiler, 100)
            profiler.step("later" if index > 20 else "first")
    assert profiler.profile._snapshot.sampling.windows == 24
    notes = profiler.profile.quality.notes
    assert ("nothing was recorded: no window held a whole step" in notes) == (not kept)


@pytest.mark.filterwarnings("ignore:.*what each step costs")
def test_watching_each_step_is_in_the_account():
    model, costs_ns = small_model(), []
    with Profiler(max_overhead_pct=1, sample_python=False) as profiler, torch.no_grad():
        for _ in range(2000):  # most are too close to the last for a reading of memory
            model(torch.ones(1, 32))
            costs_ns.append(profiler._session.light.native.steps_cost_ns)
    assert all(before < after for before, after in itertools.pairwise(costs_ns))
    assert profiler.profile._snapshot.sampling.costs_ns["watching"] >= costs_ns[-1]


def test_a_long_evaluation_in_an_open_window_is_in_the_account_but_not_the_figures():
    calls = 20_000
    with Profiler(max_overhead_pct=1) as profiler:
        run_until(profiler, lambda: (add_once(), advance(profiler, 100)), 1)
        while not ENGINE.running():
            simulate(profiler, 1)
        before, values = profiler._session.policy.budget.costs_ns["slower steps"], torch.ones(1)
        for _ in range(calls):
            values.neg_()
        advance(profiler, 10_000)
    assert "aten::neg_" not in by(profiler.profile, "op")
    added_ns = profiler.profile._snapshot.sampling.costs_ns["slower steps"] - before
    assert 20 * calls < added_ns < 100 * SECOND


def test_windows_cause_no_compile():
    compiles = []
    model = torch.compile(small_model(), backend=lambda graph, _: compiles.append(1) or graph)
    batch = torch.randn(8, 32)
    with Profiler(max_overhead_pct=1) as profiler:
        run_until(profiler, lambda: model(batch).sum().backward(), 3, call_step=False)
    assert compiles == [1]
    calls = by(profiler.profile, "module", phase="forward")["Sequential"]
    assert calls == profiler.profile.summary.recorded_steps


def test_a_step_that_may_start_a_rare_window_may_start_any_other():
    log, chosen = _core.StepTracker(), {bits: [] for bits in (3, 6)}
    log.start(False)
    for index in range(1 << 14):
        for log.zero_bits, indices in chosen.items():
            indices += [index] * log.may_start()
        log.step()
    assert set(chosen[6]) < set(chosen[3])
    assert [len(indices) for indices in chosen.values()] == pytest.approx([2048, 256], rel=0.02)
    assert {index % 10 for index in chosen[6]} == set(range(10))


def test_the_list_of_steps_is_bounded_and_keeps_the_slowest_old_ones():
    with Profiler(max_overhead_pct=1e-3) as profiler:
        simulate(profiler, 40_000, lambda index: 500 if index == 1234 else 0.01, lambda: None)
        with pytest.warns(RuntimeWarning, match="what each step costs"):
            profiler.stop()
    steps = profiler.profile.steps
    assert profiler.profile.summary.steps == 40_000
    assert len(steps) <= 16_384 + 16 + 3
    assert [step.index for step in steps[-16_384:]] == list(range(40_000 - 16_384, 40_000))
    slowest = slow_steps(profiler.profile._snapshot)[0]
    assert (slowest.index, slowest.recorded) == (1234, False)
    assert slowest.wall_time_us == pytest.approx(500e6, rel=0.01)


def test_the_sum_of_windows_stays_within_the_caps(monkeypatch, tmp_path):
    monkeypatch.setattr(cycles, "SPARE_STRINGS", 0)
    monkeypatch.setattr(budget, "WINDOW_NS", 0)
    monkeypatch.setattr(sampling, "WARMUP_RATIO", 1000)
    monkeypatch.setattr(_core, "RECENT_EVENTS", 256)
    values = torch.ones(1)

    def step():
        size = profiler._session.tracker.count + 1
        thread = threading.Thread(target=values.abs_, name="worker")
        thread.start()
        thread.join()
        with torch.profiler.record_function(f"request {size}"):
            values.abs_()
        values.expand(size).neg()

    with Profiler(max_overhead_pct=1) as profiler:
        run_until(profiler, step, 110)
    profiler.profile.save(tmp_path / "a.tprof")
    profile = load(tmp_path / "a.tprof")
    recorded, shapes = profile.summary.recorded_steps, by(profile, "shapes", op="aten::neg")
    assert (len(shapes), shapes["(other)"]) == (17, recorded - 16)
    assert by(profile, "region")["(other)"] == recorded - 64
    assert len(profile.rows("thread")) == 65
    assert by(profile, "op")["aten::abs_"] == 2 * recorded
    assert len(profile._snapshot.strings) < recorded
    profile.export_chrome_trace(
        tmp_path / "a.json", last := int(profile._snapshot.steps["index"][-1])
    )
    assert f'"request {last + 1}"' in (tmp_path / "a.json").read_text()
    assert_rows_add_up(profile)


@pytest.mark.parametrize("slow", [[9000, 3000, 1000], [1000] * 12], ids=["falling", "level"])
def test_warmup_is_left_out(slow):
    with Profiler(max_overhead_pct=1) as profiler:
        simulate(profiler, 60, lambda index: slow[index] if index < len(slow) else 100)
    assert profiler.profile._snapshot.steps["index"].min() >= len(slow)
    assert not profiler.profile._snapshot.notes


def test_modules_keep_their_names_whichever_a_window_meets_first():
    first, second, batch = small_model(), small_model(128), torch.randn(8, 32)
    with Profiler(max_overhead_pct=1) as profiler:
        run_until(profiler, lambda: (first(batch), second(batch), second[0](batch)), 1)
        run_until(profiler, lambda: (second[0](batch), second(batch), first(batch)), 2)
    steps = profiler.profile.summary.recorded_steps
    assert nonzero(by(profiler.profile, "module", figure="flops")) == {
        "Sequential.0": steps * 2 * 8 * 32 * 64,
        "Sequential.2": steps * 2 * 8 * 64 * 16,
        "Sequential#2.0": steps * 2 * 2 * 8 * 32 * 128,
        "Sequential#2.2": steps * 2 * 8 * 128 * 16,
    }


def test_a_stronger_source_discards_the_steps_of_a_weaker_one():
    model, batch = small_model(), torch.randn(8, 32)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with Profiler(max_overhead_pct=1) as profiler:
        for _ in range(12):
            for _ in range(12):
                advance(profiler, 100)
                checkpoint(model, batch, use_reentrant=False).sum().backward()
            optimizer.step()
    profile = profiler.profile
    assert profile.summary.steps == 12
    assert (
        by(profile, "module", phase="forward")["Sequential"] == 12 * profile.summary.recorded_steps
    )
    assert [step.wall_time_us for step in profile.steps[:3]] == pytest.approx(
        [1200e6] * 3, rel=0.01
    )


def test_no_window_starts_in_backward():
    weight = torch.ones(4, requires_grad=True)
    with pytest.warns(RuntimeWarning, match="steps ended inside a backward pass"):  # noqa: SIM117
        with Profiler(max_overhead_pct=1) as profiler:
            weight.register_hook(lambda _: profiler.step())
            for _ in range(20):
                advance(profiler, 100)
                weight.sum().backward()
                assert not ENGINE.running()


@pytest.mark.parametrize("obstacle", ["capture", "compile"])
def test_no_window_starts_or_ends_while_another_thread_is_in_one_of_these(obstacle, monkeypatch):
    from torch._dynamo.convert_frame import compile_lock

    for name in ("capture_begin", "capture_end"):
        monkeypatch.setattr(torch.cuda.CUDAGraph, name, lambda self: None)
    inside, leave = threading.Semaphore(0), threading.Semaphore(0)

    def block():
        graph = torch.cuda.CUDAGraph
        graph.capture_begin(None) if obstacle == "capture" else compile_lock.acquire()
        inside.release()
        leave.acquire()
        graph.capture_end(None) if obstacle == "capture" else compile_lock.release()

    with Profiler(max_overhead_pct=1) as profiler:
        for recording in (False, True):
            thread = threading.Thread(target=block, daemon=True)
            thread.start()
            inside.acquire()
            for _ in range(20):
                simulate(profiler, 1)
                assert ENGINE.has_active_subscription() == recording
            leave.release()
            thread.join()
            while ENGINE.has_active_subscription() == recording:
                simulate(profiler, 1)
    assert by(profiler.profile, "op")["aten::add_"] == profiler.profile.summary.recorded_steps == 20


@pytest.mark.parametrize("method", ["__init__", "restart", "_freeze", "_snapshot"])
def test_a_fault_never_reaches_the_program(method, monkeypatch):
    monkeypatch.setattr(Recording, method, lambda *_, **__: 1 / 0)
    with Profiler(max_overhead_pct=1) as profiler:
        with pytest.warns(RuntimeWarning, match="ZeroDivisionError") as caught:
            simulate(profiler, 30)
        assert len(caught) == 1
        assert not ENGINE.running()
    assert (profiler.profile.summary.steps, profiler.profile.summary.recorded_steps) == (30, 0)


@pytest.mark.parametrize(("steps", "why"), [(0, "without steps"), (3, "had too few")])
def test_a_run_without_a_window_says_why(steps, why):
    with pytest.warns(RuntimeWarning, match=why), Profiler(max_overhead_pct=1) as profiler:
        simulate(profiler, steps)
    assert any(why in note for note in profiler.profile.quality.notes)
    assert profiler.profile.summary.op_calls is None
    assert "nothing was recorded" in str(profiler.profile)


def test_a_short_run_has_figures_and_says_that_it_passed_the_limit():
    with pytest.warns(RuntimeWarning, match="too short"):  # noqa: SIM117
        with Profiler(max_overhead_pct=1) as profiler:
            simulate(profiler, 8, lambda _: 150 if ENGINE.running() else 100)
    assert by(profiler.profile, "op")["aten::add_"] == profiler.profile.summary.recorded_steps == 2


def test_it_adds_up_when_entered_again_and_leaves_no_hook():
    hooks = lambda: (vars(torch.optim.Optimizer).copy(), vars(torch.cuda.CUDAGraph).copy())  # noqa: E731
    before, profiler = hooks(), Profiler(max_overhead_pct=1)
    for _ in range(2):
        with profiler:
            simulate(profiler, 20)
        simulate(profiler, 5)
    assert [step.index for step in profiler.profile.steps] == list(range(40))
    assert hooks() == before


def test_a_forked_child_opens_no_window():
    with Profiler(max_overhead_pct=1) as profiler:
        if (child := os.fork()) == 0:
            running = [simulate(profiler, 1) or ENGINE.running() for _ in range(20)]
            os._exit(any(running))
        simulate(profiler, 20)
    assert os.waitpid(child, 0)[1] == 0


def test_running_out_of_memory_in_a_window_is_reported(capsys):
    with Profiler(max_overhead_pct=1) as profiler:
        while not ENGINE.running():
            simulate(profiler, 1)
        with pytest.raises(RuntimeError):
            torch.empty(1 << 60, dtype=torch.uint8)
        time.sleep(0)
        simulate(profiler, 1)
    assert profiler.profile.oom.requested_bytes == 1 << 60
    assert "Out of memory" in capsys.readouterr().err


@isolated
def test_cupti_is_finalized_after_each_window_and_attached_ever_more_rarely(library):
    gpu = StandIn(library)
    with Profiler(max_overhead_pct=1) as profiler:
        run_until(profiler, lambda: gpu.state.kinds_enabled and gpu.launch(), 3)
        assert (gpu.state.finalized, gpu.state.subscribed, gpu.state.kinds_enabled) == (3, 0, 0)
    summary = profiler.profile.summary
    assert summary.kernels == summary.gpu_time_us == summary.recorded_steps
    assert {step.gpu_time_us for step in profiler.profile.steps} == {None, 1}

    week = budget.Budget(100)
    for elapsed in range(0, 7 * 86_400 * SECOND, 4 * SECOND):
        if week.affords_window(elapsed):
            week.add_window({"starting": 1}, elapsed, attached=True)
    assert 7 * 86_400 / 600 < week.windows < 1200


@pytest.mark.parametrize("cause", ["detach is off", "torch.profiler has run"])
@isolated
def test_it_warns_if_cupti_stays(library, cause):
    gpu = StandIn(library)
    gpu.state.slot_taken = cause != "detach is off"
    with Profiler(max_overhead_pct=1, detach=cause != "detach is off") as profiler:  # noqa: SIM117
        with pytest.warns(RuntimeWarning, match=f"cannot be met.*{cause}"):
            simulate(profiler, 12)


def test_wrong_limits_are_refused():
    for wrong in (0, -1, 101, float("nan"), float("inf")):
        with pytest.raises(ValueError, match="above 0"):
            Profiler(max_overhead_pct=wrong)
    for wrong in ("1", True):
        with pytest.raises(TypeError, match="above 0"):
            Profiler(max_overhead_pct=wrong)
    with pytest.raises(ValueError, match="give only one"):
        Profiler(max_overhead_pct=1, schedule=torch.profiler.schedule(wait=1, warmup=1, active=1))
    with pytest.raises(ValueError, match="takes no max_overhead_pct"):
        profile_model(torch.relu, torch.ones(1), config=Profiler(max_overhead_pct=1).config)


def test_run_samples_an_unchanged_program(tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch\nmodel = torch.nn.Linear(4, 4)\nfor _ in range(200): model(torch.ones(4))"
    )
    main = "import sys; from torchprof.cli import main; sys.exit(main({}))"
    command = ["run", "--max-overhead", "1", "-o", "a.tprof", "job.py"]
    assert "of 200 steps" in run_python(main.format(command), cwd=tmp_path).stderr
    profile = load(tmp_path / "a.tprof")
    assert 0 < by(profile, "module")["Linear"] == profile.summary.recorded_steps < 200
