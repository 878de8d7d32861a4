import re
import sys

from tests.cli.support import cli, python


def test_all_is_well(capsys):
    printed = cli(capsys, "doctor").out
    assert re.search(r"^ok +bridge", printed, re.M)
    assert re.search(r"^ok +CPU", printed, re.M)


def test_without_a_compiler(tmp_path):
    bare = {"PATH": str(tmp_path), "CXX": "", "TORCHPROF_CACHE": str(tmp_path)}
    result = python("-m", "torchprof", "doctor", cwd=tmp_path, **bare)
    assert result.returncode == 1
    assert re.search(r"^BROKEN +bridge .*install g\+\+", result.stdout, re.M)
    assert re.search(r"^BROKEN +CPU +a trial recorded no operators, FLOPs", result.stdout, re.M)


def test_without_torch(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "profiles can be read, but not recorded" in cli(capsys, "doctor", status=1).out
