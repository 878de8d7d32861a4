import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest

from tests.support import ROOT, run_python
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


@pytest.mark.long
def test_a_damaged_cache_is_rebuilt_once_by_eight_ranks_that_start_together(
    quick_compiler, tmp_path
):
    environment, built = quick_compiler
    (tmp_path / "cache").mkdir()
    os.truncate(shutil.copy(built, tmp_path / "cache"), 9000)
    forks = "\n    import os, torch\n    os.fork(), os.fork(), os.fork()"
    result = run_python(forks + PROGRAM, TORCHPROF_CACHE=str(tmp_path / "cache"), **environment)
    assert result.stdout.count("False False 10") == 8
    assert (tmp_path / "runs").read_text() == "\n"


def test_an_unusable_cache_costs_only_a_build(quick_compiler, tmp_path):
    result = run_python(
        PROGRAM, TORCHPROF_CACHE=str(tmp_path / "compiler" / "below"), **quick_compiler[0]
    )
    assert result.stdout.startswith("False False 10")
    assert "TORCHPROF_CACHE" in result.stderr


def start(cache, scratch, **environment):
    """In a session of its own, like a job."""
    scratch.mkdir(exist_ok=True)
    environment |= {"TORCHPROF_CACHE": str(cache), "TMPDIR": str(scratch), "PYTHONPATH": str(ROOT)}
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(PROGRAM)],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def members(session):
    """The names of its running processes."""
    names = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            name, _, rest = path.read_text().partition("(")[2].rpartition(")")
            state, _, _, its_session = rest.split()[:4]
            names += [name] if state != "Z" and int(its_session) == session else []
    return names


def kept(cache):
    return sorted(path.suffix for path in cache.iterdir())


@pytest.mark.long
def test_eight_processes_that_start_at_once_compile_once(tmp_path):
    ranks = [start(tmp_path / "cache", tmp_path / "scratch") for _ in range(8)]
    outputs = [rank.communicate()[0] for rank in ranks]
    assert all("False False 10" in output for output in outputs), outputs
    assert "".join(outputs).count("compiling bridge.cpp") == 1
    assert kept(tmp_path / "cache") == [".lock", ".so"]


@pytest.mark.long
@pytest.mark.parametrize("kill", [os.kill, os.killpg], ids=["python alone", "the whole job"])
def test_a_killed_build_leaves_nothing_for_good(kill, tmp_path):
    cache, scratch = tmp_path / "cache", tmp_path / "scratch"
    with start(cache, scratch, CXX="g++") as killed:
        wait_until(lambda: "cc1plus" in members(killed.pid))
        kill(killed.pid, signal.SIGKILL)
    assert "False False 10" in start(cache, scratch).communicate()[0]
    wait_until(lambda: not members(killed.pid))
    assert kept(cache) == [".lock", ".so"]
    assert [path.name for path in scratch.iterdir() if "inductor" not in path.name] == []


@pytest.mark.long
@pytest.mark.parametrize("built_before", [False, True])
def test_a_read_only_home(built_before, tmp_path):
    home, scratch = tmp_path / "home", tmp_path / "scratch"
    (cache := home / ".cache/torchprof").mkdir(parents=True)
    scratch.mkdir()
    if built_before:  # as in an image that ran torchprof doctor
        shutil.copy(bridge.cache_folder() / bridge._file_name("bridge"), cache)
    # Permissions do not bind root, but a mount does. This one is private to the command.
    mounting = 'mount --bind -o ro "$0" "$0" && exec "$@"'
    read_only = ["unshare", "--map-root-user", "--mount", "sh", "-c", mounting, home]
    if subprocess.run([*read_only, "true"], capture_output=True).returncode:
        pytest.skip("this system allows no private mount")
    folders = {"HOME": home, "TMPDIR": scratch, "XDG_CACHE_HOME": "", "TORCHPROF_CACHE": ""}
    result = subprocess.run(
        [*read_only, sys.executable, "-c", textwrap.dedent(PROGRAM)],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", **folders},
        capture_output=True,
        text=True,
    )
    assert result.stdout.startswith("False False 10"), result.stderr
    assert result.stderr.count("Read-only file system") == (not built_before)
    assert [path.name for path in scratch.iterdir() if "inductor" not in path.name] == []


def test_a_user_without_a_home_builds_in_a_temporary_folder(monkeypatch, capsys):
    for name in ("HOME", "XDG_CACHE_HOME", "TORCHPROF_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.setattr(bridge, "cache_problem", None)
    monkeypatch.setattr(bridge, "_compile", lambda unit, output: output.write_text(unit))
    loaded = []
    assert bridge._load("bridge", loaded.append) is None
    assert [path.is_relative_to(tempfile.gettempdir()) for path in loaded] == [True]
    assert "home directory" in capsys.readouterr().err
