"""What the tests of the command line and of comparisons share."""

import os
import subprocess
import sys
from dataclasses import replace

import msgspec
import torch

import torchprof
from tests.support import ROOT, small_model
from torchprof.cli import main

BATCH = 8
FLOPS = 2 * BATCH * (32 * 64 + 64 * 16)  # of one forward


def record(model=None, steps=5, **options):
    model, batch = model or small_model(), torch.ones(BATCH, 32)
    with torch.no_grad(), torchprof.Profiler(**options) as profiler:
        for _ in range(steps):
            model(batch)
            profiler.step()
    return profiler.profile


def with_run(profile, **fields):
    snapshot = profile._snapshot
    return torchprof.Profile(replace(snapshot, run=msgspec.structs.replace(snapshot.run, **fields)))


def cli(capsys, *arguments, status=0):
    """Runs a verb in this process."""
    try:
        got = main(list(map(str, arguments)))
    except SystemExit as stop:
        got = stop.code
    output = capsys.readouterr()
    assert got == status, output
    return output


def refusal(capsys, *arguments):
    output = cli(capsys, *arguments, status=2)
    assert not output.out
    (line,) = output.err.splitlines()
    assert line.startswith("torchprof: ")
    return line


def python(*arguments, cwd, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=120,
    )
