import gzip
import json
import threading
import time

import pytest
import torch
from torch import nn
from torch.profiler import record_function

from tests.support import (
    MIB,
    assert_well_formed,
    by,
    isolated,
    read_trace,
    resident_bytes,
    small_model,
    spans,
)
from torchprof import GPUMemoryProfiler, Profiler, load

ONE = torch.ones(2, 2)
AWKWARD = 'q"uote \\ new\nline \x1b[31m;[bold] \u65e5\u672c\u8a9e \U0001f600'


def adds(count):
    for _ in range(count):
        ONE + ONE


def test_a_trace_has_modules_regions_operators_steps_and_memory(tmp_path):
    model = small_model()
    with Profiler() as profiler:
        for _ in range(3):
            with record_function("train"):
                model(torch.ones(8, 32)).sum().backward()
    profiler.export_chrome_trace(tmp_path / "trace.json.gz")
    trace = json.loads(gzip.decompress((tmp_path / "trace.json.gz").read_bytes()))
    assert_well_formed(trace)
    assert len(spans(trace, "cpu_op")) == profiler.profile.summary.op_calls
    assert len(spans(trace, "module")) == 3 * 4
    assert {e["name"] for e in spans(trace, "user_annotation")} == {
        "train",
        *(f"ProfilerStep#{i}" for i in range(3)),
    }
    product = next(event for event in spans(trace, "cpu_op") if event["name"] == "aten::addmm")
    assert product["args"] == {"phase": "forward", "Input Dims": [[64], [8, 32], [32, 64], [], []]}
    assert (trace["baseTimeNanoseconds"] / 1e3 + product["ts"]) / 1e6 == pytest.approx(
        time.time(), abs=60
    )
    levels = [event["args"]["allocated"] for event in trace["traceEvents"] if event["ph"] == "C"]
    assert max(levels) == profiler.profile.summary.peak_bytes


def test_awkward_names_come_back_unchanged_and_stay_text(tmp_path):
    model, scope = nn.ModuleDict({AWKWARD: nn.ReLU()}), {"ONE": ONE}
    exec(compile("def work(m): return m(ONE)", f"{AWKWARD}\udcff.py", "exec"), scope)
    model.forward = lambda _: model[AWKWARD](ONE)
    undecodable = GPUMemoryProfiler("cpu").profile_context("bad \udcff byte")
    with Profiler(with_stack=True) as profiler, record_function(AWKWARD), undecodable:
        scope["work"](model)
    profiler.profile.save(tmp_path / "saved.tprof")
    profile = load(tmp_path / "saved.tprof")
    profile.export_chrome_trace(tmp_path / "trace.json")
    events = spans(read_trace(tmp_path / "trace.json"), "module", "user_annotation")
    assert {e["name"] for e in events} == {
        AWKWARD,
        "bad ? byte",
        "ModuleDict",
        f"ModuleDict.{AWKWARD}",
    }
    assert f"{AWKWARD}\ufffd.py:1" in {event["args"].get("line") for event in events}
    profile.export_stacks(tmp_path / "stacks.txt")
    for text in (str(profile), profile.table(), (tmp_path / "stacks.txt").read_text()):
        assert "\x1b" not in text
        assert "new\\nline" in text
    assert "[bold]" in str(profile)


def test_a_trace_that_lacks_early_steps_says_so(tmp_path):
    with Profiler() as profiler:
        for _ in range(8):
            adds(10_000)
            profiler.step()
    with pytest.warns(UserWarning, match="4 early steps are missing"):
        profiler.export_chrome_trace(tmp_path / "trace.json")
    trace = read_trace(tmp_path / "trace.json")
    assert "early steps" in trace["traceEvents"][0]["args"]["name"]
    assert spans(trace, "user_annotation")[0]["name"] == "ProfilerStep#4"
    profiler.export_chrome_trace(tmp_path / "last.json", steps=range(6, 8))
    assert len(spans(read_trace(tmp_path / "last.json"), "cpu_op")) == 20_000
    with pytest.raises(ValueError, match="steps 0 to 7"):
        profiler.export_chrome_trace(tmp_path / "none.json", steps=9)
    with pytest.raises(ValueError, match="no timeline"):
        Profiler(timeline="off").export_chrome_trace(tmp_path / "none.json")


@pytest.mark.long
@isolated
def test_five_million_events_need_little_memory_and_one_step_is_small(tmp_path):
    before = resident_bytes()
    with Profiler(timeline="full") as profiler:
        for _ in range(100):
            adds(16_667)  # each is an operator, an allocation and a release
            profiler.step()
    profiler.profile.save(tmp_path / "huge.tprof")
    profile = load(tmp_path / "huge.tprof")
    profile.export_chrome_trace(tmp_path / "step.json", steps=1)
    assert by(profile, "op")["aten::add"] == 1_666_700
    assert profile.quality.notes == []
    assert resident_bytes() - before < 128 * MIB
    assert (tmp_path / "step.json").stat().st_size < 20 * MIB
    assert len(spans(read_trace(tmp_path / "step.json"), "cpu_op")) == 16_667


def test_other_threads_run_during_an_export(tmp_path):
    with Profiler(with_stack=True, timeline="full") as profiler:
        adds(100_000)
    profile, ticks = profiler.profile, 0
    export = threading.Thread(target=profile.export_chrome_trace, args=(tmp_path / "trace.json",))
    export.start()
    while export.is_alive():
        ticks += 1
        time.sleep(0.001)
    assert ticks > 5
    assert (tmp_path / "trace.json").read_bytes().count(b'"name":"aten::add"') == 100_000


def test_stacks_show_the_callers_in_order_and_weigh_the_self_time(tmp_path):
    def inner():
        return torch.ones(200, 200, requires_grad=True) @ torch.ones(200, 200)

    def outer():
        return inner()

    with Profiler(with_stack=True) as profiler:
        outer().sum().backward()
    profile = profiler.profile
    profile.export_stacks(tmp_path / "stacks.txt")
    lines = [line.rpartition(" ") for line in (tmp_path / "stacks.txt").read_text().splitlines()]
    forward = next(stack for stack, _, _ in lines if stack.endswith("aten::matmul;aten::mm"))
    assert [frame.split(" ")[0].split(".")[-1] for frame in forward.split(";")[-4:-2]] == [
        "outer",
        "inner",
    ]
    assert sum(int(weight) for _, _, weight in lines) == round(profile.rows()[0].cpu_time_us)
    line = f"{__file__}:{inner.__code__.co_firstlineno + 1}"
    assert by(profile, "line", "phase", figure="flops", op="aten::mm") == {
        (line, "other"): 16_000_000,
        (line, "backward"): 16_000_000,
    }


def test_without_stacks_asking_for_them_names_the_option(tmp_path):
    with Profiler() as profiler:
        adds(1)
    for ask in (lambda p: p.export_stacks(tmp_path / "stacks.txt"), lambda p: p.rows("line")):
        with pytest.raises(ValueError, match="with_stack=True"):
            ask(profiler.profile)
    assert not list(tmp_path.iterdir())
