"""Every test here runs in a fork: CUDA and CUPTI change a process for good."""

from pathlib import Path

import pytest

from benchmarks import loads
from tests.support import isolated


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.obj = isolated(item.obj)


@pytest.fixture(scope="session")
def real_models():
    pytest.importorskip("torchvision")
    pytest.importorskip("transformers")
    loads.import_models()
