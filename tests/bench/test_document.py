import codecs
from pathlib import Path

import pytest

from tests.bench.support import run_bench
from tests.support import ROOT, run_python
from torchprof.bench.case import Case
from torchprof.bench.grid import load

CLEAN = """\
model_params:
  - name: café
    matrix_shapes:
      - name: custom
        shapes: [[1, 2, 3]]
    enable_profiler: true
"""
CASE = Case("café", "linear", (1, 2, 3), "baseline", "bfloat16", "cpu", None, True, False)

SAVED = {
    "clean": CLEAN.encode(),
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "PowerShell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "big endian": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "no last newline": CLEAN.rstrip().encode(),
    "trailing blanks": CLEAN.replace("\n", "  \n\n").encode(),
    "markers": f"%YAML 1.1\n---\n# comment\n{CLEAN}...\n".encode(),
    "quoted": CLEAN.replace("true", '"true"').replace("2", "'2'").encode(),
    "yes": CLEAN.replace("true", "yes").encode(),
    "commented out": f"{CLEAN}    device:\nsparsity_config_recipe_names:\n # - block\n".encode(),
    "bare dash": f"{CLEAN}  -\n".encode(),
    "merged": CLEAN.replace("enable_profiler: true", "<<: {enable_profiler: true}").encode(),
    "no lists": "model_params: {name: café, enable_profiler: true, "
    "matrix_shapes: {name: custom, shapes: [[1, 2, 3]]}}".encode(),
}


def doubling(template):
    lines = [f"a{i}: &a{i} " + template.format(f"*a{i - 1}") for i in range(1, 30)]
    return "\n".join(["a0: &a0 {x: 1}", *lines, CLEAN]).encode()


def with_shapes(item):
    return f"model_params: {{matrix_shapes: [{item}]}}".encode()


REFUSED = {
    "empty": (b"", "it is empty"),
    "only comments": (b"# nothing\n", "it is empty"),
    "prose": (b"hello", "no model_params"),
    "another kind": (b'{"traceEvents": []}', "no model_params"),
    "no models": (b"model_params: []", "no model_params"),
    "binary": (b"PK\x03\x04\x00\x00", "not UTF-8"),
    "Latin-1": (CLEAN.encode("latin-1"), "not UTF-8"),
    "cut short": (CLEAN.partition(", 3")[0].encode(), "not valid YAML"),
    "tab": (CLEAN.replace("    enable", "\tenable").encode(), "in '\\tenable_profiler"),
    "two documents": (f"{CLEAN}---\n{CLEAN}".encode(), "single document"),
    "key twice": (f"{CLEAN}    name: b\n".encode(), "line 7: the key 'name' is given twice"),
    "Python tag": (b"model_params: !!python/name:os.getcwd", "python/name"),
    "no such date": (b"model_params: 2026-13-45", "month"),
    "wrong type": (f"{CLEAN}output_dir: [a]".encode(), "output_dir"),
    "null in a path": (f'{CLEAN}output_dir: "a\\0"'.encode(), "output_dir cannot be written"),
    "file for a folder": (f"{CLEAN}output_dir: grid.yml".encode(), "output_dir cannot be written"),
    "large": (CLEAN.encode() + b"#" * 256 * 1024, "larger than 256 KiB"),
    "long number": (b"a: 1" + b":1" * 100_000, "longer than 1,000"),
    "deep": (b"[" * 40 + b"]" * 40, "deeper than 32"),
    "very deep": (b"[" * 200_000, "nest"),  # some builds of libyaml refuse it first
    "deep blocks": (b"- " * 100_000, "deeper than 32"),
    "deep aliases": (doubling("[[{0}]]"), "deeper than 32"),
    "alias bomb": (doubling("[{0}, {0}]"), "aliases expand"),
    "merge bomb": (doubling("{{<<: [{0}, {0}, {0}]}}"), "aliases expand"),
    "cycle": (b"model_params: &a [*a]", "&a"),
    "large grid": (with_shapes("{name: sweep, min_power: 0, max_power: 21}"), "10,000 cases"),
    "endless grid": (with_shapes(f"{{name: pow2, max_power: {10**30}}}"), "10,000 cases"),
    "grids that add up": (with_shapes("&s {name: sweep}" + ", *s" * 19), "10,000 cases"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(form):
    Path("grid.yml").write_bytes(SAVED[form])
    grid = load(Path("grid.yml"))
    assert (grid.cases, grid.refusals) == ([CASE], [])


@pytest.mark.parametrize("form", REFUSED)
def test_an_unusable_file_gets_one_line_and_status_2(form, capsys):
    content, cause = REFUSED[form]
    Path("grid.yml").write_bytes(content)
    assert run_bench("grid.yml") == 2
    out, err = capsys.readouterr()
    (line,) = err.splitlines()
    assert line.startswith("torchprof: grid.yml: ")
    assert cause in line
    assert not out
    assert list(Path().iterdir()) == [Path("grid.yml")]


@pytest.mark.parametrize(
    ("path", "cause"),
    [("missing.yml", "No such file"), (".", "Is a directory"), ("/dev/zero", "larger than")],
)
def test_a_path_that_is_no_file(path, cause, capsys):
    assert run_bench(path) == 2
    assert cause in capsys.readouterr().err


def test_a_file_is_refused_without_loading_torch():
    code = """
        import sys
        from tests.bench.support import run_bench
        assert run_bench("pyproject.toml") == 2
        assert "torch" not in sys.modules
    """
    run_python(code, cwd=ROOT)
