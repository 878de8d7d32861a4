import pytest

from tests.cli.support import record


@pytest.fixture
def saved(tmp_path):
    """Five forward steps of the small model, with stacks."""
    path = tmp_path / "small.tprof"
    record(with_stack=True).save(path)
    return path
