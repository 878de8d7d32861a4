"""Real programs, unchanged, give the same results under `torchprof run`, and a sound profile."""

import pytest

from tests.programs import cases


def check(name, folder, ways):
    case = cases.CASES[name]
    runs = {
        way: cases.launch(case, way, folder, CUDA_VISIBLE_DEVICES="") for way in [*ways, "plain"]
    }
    for way in ways:
        cases.assert_same_run(runs["plain"], runs[way])
        cases.assert_sound(case, way, folder)


def test_one_program_recorded(tmp_path):
    check("checkpointing", tmp_path, ["recorded"])


@pytest.mark.long
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=case.skip_mark) for name, case in cases.CASES.items()]
)
def test_a_program_recorded_and_sampled(name, tmp_path):
    check(name, tmp_path, ["recorded", "sampled"])
