"""Runs the examples and the manual's code, and follows its links."""

import os
import re
import runpy

import pytest

from tests.support import ROOT, isolated
from torchprof.data import tprof
from torchprof.data.steps import STEPS
from torchprof.data.table import NODES

API_PAGES = (
    "one-call",
    "recording",
    "steps",
    "regions",
    "reading",
    "from-torch-profiler",
    "leaving-it-on",
    "every-step",
    "findings",
    "live",
)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def by_name(path):
    return path.name


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=by_name)
@isolated
def test_an_example_runs_and_prints(example, tmp_path, capfd):
    os.chdir(tmp_path)
    runpy.run_path(str(example), run_name="__main__")
    assert re.search(r"\d (us|ms)", capfd.readouterr().out)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.stem in ("README", *API_PAGES)], ids=by_name
)
@isolated
def test_a_pages_code_runs(page, tmp_path):
    os.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert blocks
    exec(compile("\n".join(blocks), str(page), "exec"), {"__name__": "__main__"})


def test_links_lead_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([\w/.-]+\.md)(?:#([\w-]+))?\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / name).read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in ("", *anchors), (page.name, name, anchor)


def test_the_formats_page_has_each_section_and_column():
    page = (ROOT / "docs/file-format.md").read_text()
    in_first_cells = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|[^|]+", page, re.MULTILINE)))
    assert set(in_first_cells) >= {*tprof._Document.__struct_encode_fields__, *NODES.names}
    of_steps = re.search(r"^\| `steps` \|(.*)", page, re.MULTILINE)[1]
    assert re.findall(r"`([^`]+)`", of_steps) == list(STEPS.names)
