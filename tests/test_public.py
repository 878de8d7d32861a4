"""What programs may rely on in every later release. Add to these lists; never take from them."""

import dataclasses
import inspect
import json
import zipfile

import pytest

import torchprof
from tests.support import ROOT, assert_rows_add_up, by
from torchprof import cli, integrations
from torchprof.analysis.findings import (
    CHECKS,
    COMPILE_CHECKS,
    COUNTER_CHECKS,
    GPU_CHECKS,
    LAUNCH_CHECKS,
    RANK_CHECKS,
    SEQUENCE_CHECKS,
)
from torchprof.analysis.memory import MemoryOwner, OutOfMemory
from torchprof.analysis.slow_steps import Growth, SlowStep

VERSION_1 = ROOT / "tests/data/version-1"

SIGNATURES = {
    "profile_model": "model, inputs, warmup_iters=5, profile_iters=10, export_trace=False, "
    "memory_snapshot=False, *, backward=False, config=None, output_dir='workspace'",
    "profile": "model, batchsize_per_replica=32, input_shape=(3, 224, 224), use_nvprof=False, "
    "input_key=None",
    "generate_model_profile": "model, input_data, profile_file_path",
    "generate_memory_profile": "model, input_data, profile_file_path",
    "KernelRecord": "name, op_type, gpu_time_us, call_count, input_shapes, roofline='', "
    "supported=False, op='', cpu_time_us=0.0, flops=None",
    "TorchProfilerConfig": "name='torch', torch_prof_activities=None, record_shapes=True, "
    "with_stack=False, profile_memory=True, with_flops=True, schedule=None, "
    "on_trace_ready_path=None, *, max_overhead_pct=None, timeline='recent', output=None, "
    "metrics_port=None, metrics_host='127.0.0.1', on_report=None, detach=True, "
    "control_steps=False, sample_python=True, counters=False",
    "Profiler": "config=None, **overrides",
    "TorchProfileWrapper": "config=None, **config_overrides",
    "profile_function": "func=None, name=None, device=None, profiler=None",
    "request": "name, id=None, samples=None, tokens=None",
    "profile_context": "name='context', device=None, profiler=None",
    "ProfiledModule.__init__": "self, module, name=None, device=None, profiler=None",
    "get_global_profiler": "device=None",
    "set_global_profiler": "profiler",
    "get_profile": "",
    "get_summary": "",
    "get_profile_results": "limit=None",
    "clear_results": "",
    "start_monitoring": "interval=0.1, device=None",
    "stop_monitoring": "",
    "GPUMemoryProfiler": "device=None, track_tensors=True, track_cpu_memory=True, "
    "collect_stack_traces=False",
    "MemoryProfiler": "device=None",
    "MemorySnapshot": "timestamp, allocated_memory, reserved_memory, max_memory_allocated, "
    "max_memory_reserved, active_memory, inactive_memory, cpu_memory, device_id=0, "
    "operation=None, stack_trace=None",
    "ProfileResult": "function_name, execution_time, memory_before, memory_after, memory_peak, "
    "memory_allocated, memory_freed, tensors_created, tensors_deleted, call_count=1, "
    "cpu_time=0.0, gpu_time=0.0",
    "profile_model_training": "model, train_loader, epochs=1, device=None, *, step_fn=None, "
    "max_batches=10",
    "load": "path",
    "compare": "old, new, fail_above=None",
    "Profile.rows": "self, *by, **where",
    "Profile.what_if": "self, speedup=2.0, on='gpu', **where",
    "Profile.save": "self, path",
    "Profile.export_html": "self, path",
    "Profile.export_chrome_trace": "self, path, steps=None",
    "Profile.export_stacks": "self, path, metric='self_cpu_time_total'",
    "Profile.key_averages": "self, group_by_input_shape=False, group_by_stack_n=0",
    "Profile.table": "self, sort_by=None, row_limit=100",
}
MEMBERS = {
    "Profile": "export_chrome_trace export_html export_stacks findings key_averages oom quality "
    "functions graph_breaks of_kind rows run_time_us save step_kinds steps "
    "summary table to_dict unprofiled what_if without_warmup",
    "Profiler": "export_chrome_trace key_averages profile start step stop table "
    "add_metadata add_metadata_json current_action export_stacks preset_metadata_json step_num",
    "GPUMemoryProfiler": "clear_results function_stats get_summary profile profile_context "
    "profile_function results snapshots start_monitoring stop_monitoring",
    "MemoryProfiler": "clear context get_summary load_results profile save_results "
    "start_monitoring stop_monitoring wrap_module",
}
FLAGS = {
    "run": "-o --output --force --max-overhead --stacks --timeline --no-shapes --no-memory -m "
    "--no-python --no-children --idle --metrics-port --metrics-host --counters --control",
    "top": "--once",
    "capture": "--steps --seconds -o --output --counters",
    "report": "--by --where --json --html --all --top",
    "export": "--format -o --output --steps",
    "open": "--perfetto",
    "diff": "--fail-above --json",
    "what-if": "--speedup --on --where --json",
    "bench": "",
    "doctor": "",
}
REPORT = {
    "summary": "wall_time_us steps recorded_steps op_calls kernels copies memsets gpu_time_us "
    "gpu_busy_us gpu_span_us comm_overlap_pct flops start_bytes peak_bytes reserved_bytes "
    "flops_utilization_pct peak_resident_bytes energy_j throttled_pct",
    "quality": "lost_records attributed_pct overhead_pct notes",
    "findings": "id where message fix saves_us saves_bytes rank step_kind expected_us",
    "unprofiled": "step_time_us gpu_busy_pct measured",
    "steps": "index wall_time_us gpu_time_us live_bytes kind id phase_times_us gpu_span_us "
    "resident_bytes",
    "step_kinds": "name steps recorded_steps total_time_us p50_us p90_us p99_us flops_per_step "
    "peak_bytes samples_per_s tokens_per_s",
    "rows": "region module op shapes kernel phase thread line device rank memory_kind calls "
    "cpu_time_us gpu_time_us flops bytes_moved bytes_allocated bytes_at_peak total_cpu_time_us "
    "total_gpu_time_us total_flops flops_per_s bytes_per_s peak_flops_pct peak_bandwidth_pct "
    "fused_with step_kind process sm_active_pct tensor_active_pct occupancy_pct dram_bytes "
    "total_dram_bytes",
}
NESTED = {
    SlowStep: "index wall_time_us usual_time_us recorded gc_time_us compile_time_us "
    "outside_time_us phases modules places function causes",
    Growth: "phase module op extra_cpu_time_us extra_gpu_time_us extra_calls",
    OutOfMemory: "device requested_bytes module op phase allocated_bytes reserved_bytes "
    "bytes_by_kind owners",
    MemoryOwner: "module op memory_kind bytes",
}
FINDINGS = (
    "slow-function "
    "data-loading host-sync launch-bound no-tensor-cores activation-peak unfused-pointwise "
    "recompile memory-growth unfused-optimizer pageable-copy slow-attention straggler "
    "exposed-communication misaligned-shape unused-autograd allocator-churn graph-break "
    "no-kv-cache padding small-grid excess-traffic uncompiled memory-format repeated-cast"
)


def printed_json(capsys, *arguments):
    cli.main([*map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


def test_the_names():
    names = {name.partition(".")[0] for name in SIGNATURES} | {"ProfileFileError", "Row"}
    assert set(torchprof.__all__) == names
    checks = CHECKS | GPU_CHECKS | COMPILE_CHECKS | RANK_CHECKS | SEQUENCE_CHECKS
    assert set(checks | LAUNCH_CHECKS | COUNTER_CHECKS) == set(FINDINGS.split())
    for name, members in MEMBERS.items():
        public = {member for member in dir(getattr(torchprof, name)) if member[0] != "_"}
        assert public == set(members.split())


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_arguments(name):
    owner, _, method = name.partition(".")
    function = getattr(getattr(torchprof, owner), method) if method else getattr(torchprof, owner)
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([one.replace(annotation=one.empty) for one in parameters])
    assert str(bare) == f"({SIGNATURES[name]})"


def test_the_flags():
    verbs = cli._parser()._subparsers._group_actions[0].choices
    flags = {verb: set(parser._option_string_actions) for verb, parser in verbs.items()}
    assert flags == {verb: {"-h", "--help", *own.split()} for verb, own in FLAGS.items()}


def test_the_json_of_report(capsys):
    document = printed_json(capsys, "report", VERSION_1 / "gpu.tprof")
    assert set(document) == {
        "version",
        "slow_steps",
        "oom",
        "functions",
        "graph_breaks",
        "report",
        "run_time_us",
        *REPORT,
    }
    assert document["version"] == 1
    for name, fields in REPORT.items():
        example = document[name] if isinstance(document[name], dict) else document[name][0]
        assert list(example) == fields.split()
    for kind, fields in NESTED.items():
        assert [field.name for field in dataclasses.fields(kind)] == fields.split()


def test_the_json_of_diff(capsys):
    document = printed_json(capsys, "diff", VERSION_1 / "cpu.tprof", VERSION_1 / "cpu.tprof")
    assert " ".join(document) == "version verdict old_runs new_runs totals changes warnings"
    assert " ".join(document["totals"][0]) == (
        "by name metric exact old new change_pct low_pct high_pct limit_pct verdict step_kind"
    )


@pytest.mark.parametrize("name", ["cpu", "gpu"])
def test_a_file_of_version_1_opens_whole(name, tmp_path):
    profile = torchprof.load(VERSION_1 / f"{name}.tprof")
    assert_rows_add_up(profile)
    assert profile.steps
    assert profile.findings
    profile.export_html(tmp_path / "page.html")
    profile.export_chrome_trace(tmp_path / "trace.json")
    again = torchprof.load(tmp_path / "trace.json").summary
    assert (again.op_calls, again.kernels) == (profile.summary.op_calls, profile.summary.kernels)


def test_the_figures_in_the_files_of_version_1():
    """On the CPU: 8 steps of Linear(32, 64), ReLU, Linear(64, 16) on 8 rows. On the GPU: 4 steps
    of 50 products of 3072 x 3072."""
    cpu, gpu = (torchprof.load(VERSION_1 / f"{name}.tprof") for name in ("cpu", "gpu"))
    assert by(cpu, "module", figure="flops", phase="forward")["Sequential.0"] == 8 * 2 * 8 * 32 * 64
    assert by(cpu, "memory_kind", figure="bytes_at_peak")["parameters"] == 4 * (33 * 64 + 65 * 16)
    assert gpu.summary.flops == 4 * 50 * 2 * 3072**3
    assert by(gpu, "kernel")["Memcpy DtoH (Device -> Pinned)"] == 4 * 50


def holds_all_of(kept, saved):
    if isinstance(saved, dict):
        return all(name in kept and holds_all_of(kept[name], saved[name]) for name in saved)
    if isinstance(saved, list):
        return len(kept) == len(saved) and all(map(holds_all_of, kept, saved))
    return kept == saved


@pytest.mark.parametrize("name", ["full", "sampled"])
def test_a_file_of_release_0_2_loses_nothing(name, tmp_path):
    """40 steps of the model above, with a compiled loss, a stall, a checkpoint and 6 requests."""
    paths = ROOT / f"tests/data/0.2.0/{name}.tprof", tmp_path / "again.tprof"
    profile = torchprof.load(paths[0])
    profile.save(paths[1])
    saved, kept = (json.loads(zipfile.Path(path, "profile.json").read_bytes()) for path in paths)
    assert holds_all_of(kept, saved)
    assert {kind.name: kind.steps for kind in profile.step_kinds} == {"train": 40, "score": 6}
    training = profile.of_kind("train")
    flops = by(training, "module", figure="flops", phase="forward")["Sequential.0"]
    assert flops == training.summary.recorded_steps * 2 * 8 * 32 * 64
    assert profile.to_dict()["slow_steps"][0]["index"] == 30
    profile.export_html(tmp_path / "page.html")


def test_the_integrations():
    assert integrations.__all__ == ["ASGIMiddleware", "LightningProfiler", "TrainerCallback"]
