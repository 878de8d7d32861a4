import os
import shutil

import pytest

from tests.support import run_python
from torchprof.record import bridge

PROGRAM = """
    import torch, torchprof
    with torchprof.profile_context("region"):
        result = torchprof.profile_model(torch.nn.Linear(4, 4), torch.ones(4))
    summary = result.profile.summary
    calls = result.profile.rows(module="Linear")[0].calls
    print(f"{summary.op_calls is None} {summary.peak_bytes is None} {calls}")
    print(torchprof.get_profile().rows(region="region")[0].calls, result)
"""


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-compiler", "was not found"), ("false", "failed")]
)
def test_without_a_compiler_it_says_what_is_missing_and_records_the_rest(compiler, cause, tmp_path):
    result = run_python(PROGRAM, CXX=compiler, TORCHPROF_CACHE=str(tmp_path))
    assert result.stdout.startswith("True True 10\n1 ")
    for stream in (result.stdout, result.stderr):
        words = " ".join(stream.split())
        assert "FLOPs and memory are not recorded" in words
        assert cause in words


@pytest.fixture
def quick_compiler(tmp_path):
    """Hands over the bridge that is built already, and counts how often it is asked."""
    built = bridge.cache_folder() / bridge._file_name("bridge")
    script = tmp_path / "compiler"
    script.write_text(
        f'#!/bin/sh\necho >> {tmp_path}/runs\nsleep 0.2\nfor last; do :; done\ncp {built} "$last"\n'
    )
    script.chmod(0o755)
    return {"CXX": str(script), "CUDA_VISIBLE_DEVICES": ""}, built


def test_a_damaged_cache_is_rebuilt_once_by_ranks_that_start_together(quick_compiler, tmp_path):
    environment, built = quick_compiler
    (tmp_path / "cache").mkdir()
    os.truncate(shutil.copy(built, tmp_path / "cache"), 9000)
    forks = "\n    import os, torch\n    os.fork(), os.fork()"
    result = run_python(forks + PROGRAM, TORCHPROF_CACHE=str(tmp_path / "cache"), **environment)
    assert result.stdout.count("False False 10") == 4
    assert (tmp_path / "runs").read_text() == "\n"


def test_an_unusable_cache_costs_only_a_build(quick_compiler, tmp_path):
    result = run_python(
        PROGRAM, TORCHPROF_CACHE=str(tmp_path / "compiler" / "below"), **quick_compiler[0]
    )
    assert result.stdout.startswith("False False 10")
    assert "TORCHPROF_CACHE" in result.stderr
