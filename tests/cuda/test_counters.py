"""Hardware counters against the stand-in, whose card does just what a test says."""

import json
import os
import re
import time
import warnings

import pytest
import torch
from torch import nn

import torchprof
from tests.cuda.card import ONE_BLOCK, PRODUCT, STREAMING, US, Card, build, record_three_kernels
from tests.cuda.standin import MS, Calling, StandIn, both_ways
from tests.cuda.test_compiled import run_graph
from tests.support import ROOT, assert_rows_add_up, isolated, threads_and_files
from torchprof import Profiler
from torchprof.cli import checks
from torchprof.record.sources.counters import Counters

FUNCTIONS = re.findall(r"X\((cu\w+)\)", (ROOT / "csrc/cuda/pm_session.c").read_text())
FOREVER = 1 << 62


@pytest.fixture(scope="module")
def pm_library(tmp_path_factory):
    return build(tmp_path_factory.mktemp("standin"))


def by(profile, key):
    return {getattr(row, key): row for row in profile.rows(key)}


def assert_figures(row, values, ns, points=0.5, rel=0.01):
    sm, tensor, warps, _, rate = values
    assert row.sm_active_pct == pytest.approx(sm, abs=points)
    assert row.tensor_active_pct == pytest.approx(tensor, abs=points)
    assert row.occupancy_pct == pytest.approx(100 * warps / sm, abs=2 * points)
    assert row.total_dram_bytes == pytest.approx(rate * ns, rel=rel, abs=4000 * ns * rel)


@pytest.mark.parametrize("ticks", [1, 3])
@both_ways
@isolated
def test_rows_have_what_the_card_did_in_all_steps(pm_library, slot_taken, ticks, tmp_path):
    card = Card(pm_library)
    card.state.slot_taken, card.state.ticks_per_ns = slot_taken, ticks
    profile = record_three_kernels(card, steps=100)
    profile.save(tmp_path / "a.tprof")
    for one in (profile, torchprof.load(tmp_path / "a.tprof")):
        kernels, modules = by(one, "kernel"), by(one, "module")
        assert_figures(kernels["product"], PRODUCT, 100 * 900 * US)
        assert_figures(kernels["stream"], STREAMING, 100 * 400 * US)
        assert_figures(modules["Calling#2"], STREAMING, 100 * 400 * US)
        assert kernels["one block"].sm_active_pct == pytest.approx(1, abs=0.1)
        assert modules["Calling"].dram_bytes == kernels["product"].dram_bytes
        assert not [note for note in one.quality.notes if "counters" in note]
    assert (card.pm.initialized, card.pm.hosts, card.pm.enabled, card.pm.misuses) == (0, 0, 0, 0)


def check_failure(card, function, turns):
    before = threads_and_files()
    card.fail(function, turns)
    profile = record_three_kernels(card, steps=3)
    failed, context = card.state.turn > turns.start, (function, turns, profile.quality.notes)
    card.fail("")
    assert profile.summary.gpu_time_us == pytest.approx(3 * 1500, abs=0.1), context
    row = by(profile, "kernel")["product"]
    if row.tensor_active_pct is None:
        assert any("counters" in note for note in profile.quality.notes), context
    else:
        assert row.tensor_active_pct == pytest.approx(90, abs=1), context
    ends = function.endswith(("Disable", "Deinitialize", "DeInitialize"))
    if failed and not turns.start and not ends:
        assert row.tensor_active_pct is None, context
        assert any(f"{function} failed" in note for note in profile.quality.notes), context
    if not ends:
        assert (card.pm.initialized, card.pm.hosts, card.pm.enabled) == (0, 0, 0), context
    assert not card.pm.misuses, context
    assert threads_and_files() == before, context
    card.pm.initialized = card.pm.hosts = card.pm.enabled = 0
    return failed


@isolated
def test_every_call_fails_in_turn(pm_library):
    warnings.simplefilter("ignore")
    card = Card(pm_library)
    record_three_kernels(card, steps=1)
    for function in FUNCTIONS:
        assert check_failure(card, function, range(FOREVER)), function
        check_failure(card, function, range(1, FOREVER))
    assert len(FUNCTIONS) > 20
    assert_figures(by(record_three_kernels(card), "kernel")["product"], PRODUCT, 20 * 900 * US)


@pytest.mark.parametrize(
    ("error", "advice"),
    [(35, "NVreg_RestrictProfilingToAdminUsers=0"), (40, "virtual GPU"), (26, "another tool")],
)
@isolated
def test_a_refusal_says_what_to_change(pm_library, error, advice):
    card = Card(pm_library)
    assert checks._counters()[0] == "ok"
    card.pm.error = error
    card.fail("cuptiPmSamplingEnable")
    with pytest.warns(RuntimeWarning, match=advice):
        profile = record_three_kernels(card, steps=2)
    assert any(advice in note for note in profile.quality.notes)
    assert profile.summary.kernels == 6
    assert {row.dram_bytes for row in profile.rows("kernel")} == {None}
    state, _, sentence = checks._counters()
    assert state == "absent"
    assert advice in sentence


@isolated
def test_a_card_without_pm_sampling_is_named(pm_library):
    card = Card(pm_library)
    card.pm.unsupported = True
    with pytest.warns(RuntimeWarning, match="this card has no PM sampling"):
        assert record_three_kernels(card, steps=1).summary.kernels == 3


@isolated
def test_a_cupti_without_pm_sampling_records_all_else(library):
    gpu = StandIn(library)
    with pytest.warns(RuntimeWarning, match="no PM sampling"), Profiler(counters=True) as profiler:
        gpu.launch()
    assert profiler.profile.summary.kernels == 1


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="it is about a machine without a GPU")
def test_without_a_gpu_the_note_says_so():
    with warnings.catch_warnings(action="ignore"), Profiler(counters=True) as profiler:
        torch.ones(1)
    assert any("need an NVIDIA GPU" in note for note in profiler.profile.quality.notes)
    assert profiler.profile.rows(op="aten::ones")[0].sm_active_pct is None
    with pytest.raises(ValueError, match="must include 'cuda'"):
        Profiler(counters=True, torch_prof_activities=["cpu"])


@isolated
def test_nothing_is_sampled_unless_it_is_asked_for(pm_library):
    card = Card(pm_library)
    with Profiler() as outer:
        card.launch()
        assert not card.pm.initialized
        inner = record_three_kernels(card)
        assert not card.pm.initialized
    assert_figures(by(inner, "kernel")["product"], PRODUCT, 20 * 900 * US)
    assert by(outer.profile, "kernel")["product"].tensor_active_pct is None


def record_steps(card, step, steps):
    with Profiler(counters=True) as profiler:
        card.run(step, steps, profiler)
    return profiler.profile


@isolated
def test_many_steps_separate_neighbours_that_are_shorter_than_a_sample(pm_library):
    card = Card(pm_library)
    ns = Counters.options.interval_ns * 7 // 10
    kinds = {"product": PRODUCT, "stream": STREAMING, "half": (50, 30, 20, 5, 2000)}

    def step():
        for name, values in [*kinds.items()] * 3:
            card.kernel(name, ns, values)

    kernels = by(record_steps(card, step, 200), "kernel")
    for name, values in kinds.items():
        assert_figures(kernels[name], values, 600 * ns, points=3, rel=0.03)


@isolated
def test_the_interval_is_shorter_while_most_kernels_are_tiny(pm_library):
    card, options = Card(pm_library), Counters.options
    Counters.options, ns = options._replace(window_samples=2048), options.interval_ns // 4

    def step():
        for _ in range(250):
            card.kernel("product", ns, PRODUCT), card.kernel("stream", ns, STREAMING)

    with Profiler(counters=True) as profiler:
        while card.pm.interval_ns != options.short_interval_ns:
            card.run(step, 5)
        while any(
            (kernels := by(profiler.profile, "kernel"))[name].tensor_active_pct is None
            for name in ("product", "stream")
        ):
            card.run(step, 10)
        while card.pm.interval_ns != options.interval_ns:
            card.run(lambda: card.kernel("long", MS, PRODUCT), 20)
    assert kernels["product"].tensor_active_pct == pytest.approx(90, abs=10)
    assert kernels["stream"].tensor_active_pct == pytest.approx(0, abs=10)


@isolated
def test_two_kernels_that_alternate_once_a_sample_are_unknown_and_not_wrong(pm_library):
    card, ns = Card(pm_library), Counters.options.interval_ns // 2

    def step():
        for _ in range(400):
            card.kernel("product", ns, PRODUCT), card.kernel("stream", ns, STREAMING)

    tensor_pct = by(record_steps(card, step, 3), "kernel")["product"].tensor_active_pct
    assert tensor_pct is None or tensor_pct == pytest.approx(90, abs=5)


class Block(nn.Module):
    def __init__(self, *functions):
        super().__init__()
        self.parts = nn.ModuleList(map(Calling, functions))

    def forward(self):
        for part in self.parts:
            part()


def mean(*kinds):
    return [sum(values) / len(kinds) for values in zip(*kinds, strict=True)]


@isolated
def test_kernels_too_short_to_tell_apart_are_unknown_and_their_module_is_right(pm_library):
    card = Card(pm_library)
    ns = Counters.options.interval_ns // 20

    def launching(name, values):
        return lambda: card.kernel(name, ns, values)

    block = Block(launching("product", PRODUCT), launching("stream", STREAMING))
    profile = record_steps(card, lambda: [block() for _ in range(50)], 10)
    modules = by(profile, "module")
    for row in (*profile.rows("kernel"), modules["Block.parts.0"]):
        assert (row.tensor_active_pct, row.dram_bytes) == (None, None)
    assert_figures(modules["Block"], mean(PRODUCT, STREAMING), 1000 * ns, points=1)


@isolated
def test_kernels_that_overlap_are_unknown_and_their_module_is_right(pm_library):
    card, left, right = Card(pm_library), (40, 30, 10, 5, 1000), (50, 0, 35, 5, 1500)
    block = Block(
        lambda: card.kernel("left", 500 * US, left, gap=50 * US),
        lambda: card.kernel("right", 500 * US, right, beside_last=True, stream=9),
    )
    alone = Calling(lambda: card.kernel("product", 300 * US, PRODUCT, gap=50 * US))
    profile = record_steps(card, lambda: (block(), alone()), 20)
    kernels, modules = by(profile, "kernel"), by(profile, "module")
    for row in (kernels["left"], kernels["right"], modules["Block.parts.1"]):
        assert (row.sm_active_pct, row.dram_bytes) == (None, None)
    assert_figures(modules["Block"], (90, 30, 45, 10, 2500), 20 * 500 * US)
    assert_figures(kernels["product"], PRODUCT, 20 * 300 * US)


@isolated
def test_a_replayed_graphs_kernels_keep_their_modules(pm_library):
    card, nodes = Card(pm_library), iter(range(1, 3))
    block = Block(*[lambda: card.call(makes_node=next(nodes))] * 2)

    def replay():
        correlation = card.call(b"cuGraphLaunch")
        card.kernel("product", 300 * US, PRODUCT, correlation=correlation, node=1)
        card.kernel("stream", 100 * US, STREAMING, correlation=correlation, node=2)

    with Profiler(counters=True) as profiler:
        card.call(b"cuStreamBeginCapture_v2"), block(), card.call(b"cuStreamEndCapture")
        card.run(replay, 50, profiler)
    modules = by(profiler.profile, "module")
    assert_figures(modules["Block.parts.0"], PRODUCT, 50 * 300 * US)
    assert_figures(modules["Block.parts.1"], STREAMING, 50 * 100 * US)


@isolated
def test_modules_that_share_a_compiled_kernel_split_its_bytes(pm_library):
    card = Card(pm_library)
    profile = record_steps(
        card, lambda: run_graph(lambda: card.kernel("fused", 400 * US, STREAMING)), 20
    )
    modules = by(profile, "module")
    assert_figures(modules["Net.a.x"], STREAMING, 20 * 300 * US)
    assert_figures(modules["Net.b"], STREAMING, 20 * 100 * US)


@isolated
def test_windows_go_on_while_the_card_works_through_its_queue_and_slows_down(pm_library):
    card = Card(pm_library)
    Counters.options = Counters.options._replace(window_samples=5000)

    def queue_all():
        for slowdown in [1] * 30 + [2] * 100:  # as a power limit does
            card.kernel("stream", 5 * MS * slowdown, (100, 0, 85, 8, 3000 / slowdown))

    (row,) = [row for row in record_steps(card, queue_all, 1).rows("kernel") if row.kernel]
    # The first window alone would give 1.8 times as much.
    assert row.dram_bytes == pytest.approx(130 * 5 * MS * 3000, rel=0.2)


@isolated
def test_a_long_run_keeps_its_figures_once_old_windows_are_reduced_to_sums(pm_library):
    card = Card(pm_library)
    Counters.options = Counters.options._replace(interval_ns=1000, window_samples=1 << 16)
    with Profiler(counters=True) as profiler:
        card.run(lambda: card.kernel("early", MS, PRODUCT), 30)
        assert profiler.profile.summary.kernels == 30  # reading brings the records in
        early_windows = card.pm.windows
        while card.pm.windows < early_windows + 6:  # each has over a third of what is kept
            card.run(lambda: card.kernel("late", MS, STREAMING), 20)
    kernels = by(profiler.profile, "kernel")
    assert_figures(kernels["early"], PRODUCT, 30 * MS)
    assert_figures(kernels["late"], STREAMING, kernels["late"].calls * MS)


@isolated
def test_another_process_on_the_card_is_noted(pm_library):
    card = Card(pm_library)

    def step():
        card.kernel("product", 300 * US, PRODUCT, gap=400 * US)
        card.work(card.free_at + 100 * US, card.free_at + 300 * US, STREAMING)

    assert any("another process" in note for note in record_steps(card, step, 20).quality.notes)


@isolated
def test_sampling_moves_to_the_busiest_gpu(pm_library):
    card = Card(pm_library)
    Counters.options = Counters.options._replace(window_samples=5000)
    with Profiler(counters=True) as profiler:
        assert card.pm.device == 0
        card.run(lambda: card.kernel("elsewhere", 10 * US, ONE_BLOCK), 1)
        while card.pm.device == 0:
            card.run(lambda: card.kernel("product", MS, PRODUCT, device=1), 10)
        windows = card.pm.windows
        while card.pm.windows < windows + 3:
            card.run(lambda: card.kernel("product", MS, PRODUCT, device=1), 30)
    assert by(profiler.profile, "device")["cuda:1"].tensor_active_pct == pytest.approx(90, abs=1)


@isolated
def test_a_schedules_cycles_add_up(pm_library):
    card = Card(pm_library)
    schedule = torch.profiler.schedule(wait=1, warmup=0, active=2, repeat=2)
    with Profiler(counters=True, schedule=schedule) as profiler:
        for _ in range(6):
            card.run(lambda: card.kernel("product", 10 * MS, PRODUCT), 1)
            profiler.step()
    assert_figures(by(profiler.profile, "kernel")["product"], PRODUCT, 4 * 10 * MS)


@isolated
def test_a_kernel_that_one_recording_caught_counts_in_all(pm_library):
    card, profiler = Card(pm_library), Profiler(counters=True)
    with profiler:
        card.run(lambda: card.kernel("product", MS, PRODUCT), 10, profiler)
    with profiler:
        start = card.now() + 500 * MS  # after the last window
        card.record(card.call(), start, start + 30 * MS, name="product")
        profiler.step()
    assert_figures(by(profiler.profile, "kernel")["product"], PRODUCT, 40 * MS)


@isolated
def test_a_forked_child_leaves_the_sampler_alone(pm_library):
    card = Card(pm_library)
    with Profiler(counters=True) as profiler:
        if not (child := os.fork()):
            calls = card.state.calls
            profiler.stop()
            os._exit(card.state.calls != calls)
        assert os.waitpid(child, 0)[1] == 0
        card.run(lambda: card.kernel("product", MS, PRODUCT), 100)
    assert_figures(by(profiler.profile, "kernel")["product"], PRODUCT, 100 * MS)


@pytest.mark.long
@isolated
def test_a_call_that_never_returns_does_not_hang_the_program(pm_library):
    warnings.simplefilter("ignore")
    card, start = Card(pm_library), time.monotonic()
    card.pm.decode_hangs = True
    profile = record_three_kernels(card, steps=2)
    assert time.monotonic() - start < 20
    assert profile.summary.kernels == 6
    assert any("has not returned" in note for note in profile.quality.notes)
    assert not card.state.finalized
    card.pm.decode_hangs = False
    assert record_three_kernels(card, steps=2).summary.kernels == 6


@isolated
def test_the_report_says_what_limits_each_kernel(pm_library):
    profile = record_three_kernels(Card(pm_library), steps=30)
    limits = {one["kernel"]: one["limit"] for one in profile.to_dict()["report"]["kernels"]}
    assert limits == {
        "product": "tensor cores",
        "stream": "memory",
        "one block": "too little parallel work",
    }
    # 3,000 of an H100's 3,350 GB/s.
    assert re.search(r"stream +400 us +100% +0% +90% +memory", str(profile))
    assert "other processes" in str(profile)
    assert_rows_add_up(profile)


@isolated
def test_the_chrome_trace_has_the_lanes(pm_library, tmp_path):
    profile = record_three_kernels(Card(pm_library), steps=10)
    profile.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    lane = [event for event in events if event["name"] == "tensor cores active, %"]
    products = [event for event in events if event["name"] == "product"]
    inside = {
        sample["args"]["value"]
        for kernel in products
        for sample in lane
        if kernel["ts"] + 20 < sample["ts"] < kernel["ts"] + kernel["dur"] - 40
    }
    assert inside - {0} == {90}
    assert {sample["pid"] for sample in lane} == {products[0]["pid"]}
    assert {e["args"]["value"] for e in events if e["name"] == "SM clock, MHz"} == {0, 1500}
    assert lane[-1]["args"]["value"] == 0
    assert torchprof.load(tmp_path / "trace.json").summary.kernels == 30
