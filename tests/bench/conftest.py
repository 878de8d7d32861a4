import pytest

from torchprof.bench import measure


@pytest.fixture(autouse=True)
def _quick_and_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WARMUP_S", "BLOCK_S", "TIMING_S"):
        monkeypatch.setattr(measure, name, 0.001)
