"""Runs each program with and without `torchprof run`, and says what its profile must hold."""

import importlib.util
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import torchprof
from tests.programs.sizes import BATCH, BLOCKS, HIDDEN, LENGTH, STEPS, VOCABULARY, WIDTH
from tests.support import ROOT, assert_rows_add_up, by

WAYS = {"plain": None, "recorded": [], "sampled": ["--max-overhead", "50"]}
LAYER = 2 * BATCH * WIDTH * HIDDEN  # the FLOPs of one
FORWARD = 2 * BLOCKS * LAYER
TRAINING = 3 * FORWARD - LAYER  # the input needs no gradient
LOGITS = 2 * BATCH * WIDTH * VOCABULARY  # of one token of each sequence
# Unlike the findings about time, these would be false here however busy the machine is.
FALSE_FINDINGS = {"memory-growth", "recompile", "unused-autograd", "activation-peak"}


def _exists(name):
    if name == "torch.jit.script":  # torch 2.16 has no TorchScript
        return hasattr(torch.jit, "script")
    return importlib.util.find_spec(name)


@dataclass(frozen=True)
class Case:
    """In each step, `module` is called `calls` times, and does `flops` in all phases."""

    command: str
    module: str = "Net.blocks.1.up"
    calls: int = 1
    flops: int | None = 3 * LAYER
    extra_calls: int = 0  # in the whole run
    extra_flops: int = 0  # of each of those
    phases: str = "forward backward optimizer"
    needs: tuple[str, ...] = ()
    ranks: int = 1
    evaluates: bool = False  # each call of `module` is a step of its own kind, with its own windows

    @property
    def missing(self):
        return [package for package in self.needs if not _exists(package)]

    @property
    def skip_mark(self):
        return pytest.mark.skipif(bool(self.missing), reason=f"it needs {self.missing}")


CASES = {  # the slowest first
    "cuda_graphs": Case("compiled reduce-overhead"),
    "compiled": Case("compiled default"),
    "trainer": Case(
        "hf_trainer",
        "LlamaForCausalLM.lm_head",
        calls=2,
        flops=2 * 3 * LENGTH * LOGITS,
        phases="data forward backward optimizer",
        needs=("transformers", "accelerate"),
    ),
    "generate": Case(
        "hf_generate",
        "LlamaForCausalLM.lm_head",
        flops=LOGITS,
        phases="forward",
        needs=("transformers",),
    ),
    "lightning": Case(
        "lightning_fit",
        "Task.net.blocks.1.up",
        extra_calls=6,  # two batches of validation, before training and after each epoch
        extra_flops=LAYER,
        phases="data forward backward optimizer",
        needs=("lightning",),
    ),
    "spawned_workers": Case("workers spawn", phases="data forward backward optimizer"),
    "forked_workers": Case("workers fork", phases="data forward backward optimizer"),
    "ddp": Case("parallel ddp", ranks=2),
    "fsdp": Case("parallel fsdp", ranks=2),
    "fsdp2": Case("parallel fsdp2", ranks=2),
    "autocast": Case("autocast"),
    "checkpointing": Case(
        "checkpointing",
        "Checkpointed.blocks.1.up",
        flops=4 * LAYER,
        phases="forward recompute backward optimizer",
    ),
    "transforms": Case(
        "transforms",
        extra_calls=1,
        extra_flops=3 * LAYER,
        phases="forward backward",
    ),
    "torchscript": Case("torchscript", "Net", flops=TRAINING, needs=("torch.jit.script",)),
    "sparse_and_nested": Case("sparse_and_nested", calls=2, flops=2 * LAYER, evaluates=True),
}


def launch(case, way, folder, limit_s=900, **environment):
    """Returns each rank's exit status, output and errors."""
    script, *arguments = case.command.split()
    (folder := folder / way).mkdir(parents=True)
    ours = [] if WAYS[way] is None else ["-m", "torchprof", "run", "-o", "{rank}.tprof", *WAYS[way]]
    command = [sys.executable, *ours, Path(__file__).with_name(f"{script}.py"), *arguments]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, (str(ROOT), os.getenv("PYTHONPATH")))),
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # the same sums on any stream
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        **environment,
    }
    logs = [(folder / f"{rank}.out", folder / f"{rank}.err") for rank in range(case.ranks)]
    with ExitStack() as stack:
        processes = []
        for rank, log in enumerate(logs):
            if script == "parallel":
                environment.update(RANK=str(rank), WORLD_SIZE=str(case.ranks))
            out, err = (stack.enter_context(path.open("w")) for path in log)
            process = subprocess.Popen(command, cwd=folder, env=environment, stdout=out, stderr=err)
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
        statuses = [process.wait(timeout=limit_s) for process in processes]
    return [
        (status, out.read_text(), err.read_text())
        for status, (out, err) in zip(statuses, logs, strict=True)
    ]


def own_errors(errors):
    """Without the report, and without the times and process ids of logs."""
    errors = re.sub(r"(?s)\ntorchprof  .*?\ntorchprof: (saved|that was rank 0)[^\n]*\n", "", errors)
    errors = re.sub(r".*torchprof: max_overhead_pct cannot be met.*\n(  .*\n)?", "", errors)
    return re.sub(r" *\d+", "0", errors)


def assert_same_run(plain, profiled):
    for (status, out, errors), ours in zip(plain, profiled, strict=True):
        assert (status, "result " in out) == (0, True), errors
        assert ours[:2] == (status, out), ours[2]
        assert own_errors(ours[2]) == own_errors(errors)


def assert_sound(case, way, folder):
    """Returns the last rank's profile."""
    for rank in range(case.ranks):
        profile = torchprof.load(folder / way / f"{rank}.tprof")
        print(profile)
        profile.export_html(folder / way / f"{rank}.html")
        assert_rows_add_up(profile)
        assert profile.quality.lost_records == 0
        assert profile.summary.steps == STEPS
        assert not FALSE_FINDINGS & {finding.id for finding in profile.findings}
        assert set(case.phases.split()) <= set(by(profile, "phase"))
        assert not re.search(
            "_orig_mod|wrapped|Parallel|FSDP", " ".join(map(str, by(profile, "module")))
        )
        (row,) = profile.rows(module=case.module)
        steps = STEPS if way == "recorded" else profile.summary.recorded_steps
        if case.evaluates and way != "recorded":
            steps = profile.of_kind("eval").summary.recorded_steps / case.calls
        assert 0 < steps <= STEPS
        more_calls = row.calls - steps * case.calls
        assert more_calls in (
            [case.extra_calls] if way == "recorded" else range(case.extra_calls + 1)
        )
        if case.flops is not None:
            assert row.flops == steps * case.flops + more_calls * case.extra_flops
    return profile
