import importlib
import importlib.util
import sys
import zipfile

import pytest

from torchprof.record.imports import AfterImport

SOURCES = {"awaited.py": "import bystander\nwhole = True", "bystander.py": ""}


@pytest.fixture(params=["folder", "zip"])
def calls(request, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "zip", "w") as archive:
        for name, source in SOURCES.items():
            archive.writestr(name, source)
        archive.extractall(tmp_path / "folder")
    monkeypatch.syspath_prepend(tmp_path / request.param)
    finders = list(sys.meta_path)
    yield []
    for name in ("awaited", "bystander"):
        sys.modules.pop(name, None)
    assert sys.meta_path == finders


def test_each_watcher_is_called_once_when_the_module_is_whole(calls):
    for _ in range(2):
        AfterImport(lambda: calls.append(sys.modules["awaited"].whole), "awaited")
    importlib.util.find_spec("awaited")  # as libraries do, to learn whether it is installed
    importlib.import_module("bystander")
    assert calls == []
    module = importlib.reload(importlib.import_module("awaited"))
    assert calls == [True, True]
    assert "exec_module" not in vars(module.__loader__)
    AfterImport(lambda: calls.append("at once"), "awaited")
    assert calls == [True, True, "at once"]


def test_the_first_of_several_to_finish_calls_back(calls):
    AfterImport(
        lambda: calls.append(hasattr(sys.modules["awaited"], "whole")), "awaited", "bystander"
    )
    importlib.import_module("awaited")
    assert calls == [False]


def test_a_failed_import_is_still_awaited_and_a_cancelled_one_is_not(calls):
    AfterImport(lambda: calls.append("cancelled"), "awaited").cancel()
    AfterImport(lambda: calls.append("awaited"), "awaited")
    sys.modules["bystander"] = None
    with pytest.raises(ModuleNotFoundError, match="bystander"):
        importlib.import_module("awaited")
    assert calls == []
    del sys.modules["bystander"]
    importlib.import_module("awaited")
    assert calls == ["awaited"]
