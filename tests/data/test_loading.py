"""Files as people save them, bad ones, and folders."""

import gzip
import io
import json
import os
import random
import re
import sys

import pytest

import torchprof
from tests.data.traces import STEP_FLOPS, document, op, span, training_step, write
from tests.support import by, nonzero, run_python
from torchprof.data import trace

EVENTS = [*training_step(1), span("user_annotation", 'é "😀" \\ \t', 1096, 2)]
TEXT = json.dumps(document(EVENTS, distributedInfo={"rank": 3}), ensure_ascii=False)
PRETTY = json.dumps(json.loads(TEXT), indent=2, sort_keys=True)


def load_bytes(tmp_path, content, name="trace.json"):
    (tmp_path / name).write_bytes(content)
    return torchprof.load(tmp_path / name)


def first_args(text):
    return TEXT.replace('"args": {', '"args": {' + text, 1).encode()


SAVED = {
    "plain": TEXT.encode(),
    "pretty, escaped and sorted": PRETTY.encode(),
    "compact": json.dumps(json.loads(TEXT), separators=(",", ":")).encode(),
    "head last": json.dumps(dict(reversed(json.loads(TEXT).items()))).encode(),
    "windows": PRETTY.replace("\n", "\r\n").encode("utf-8-sig") + b"\r\n",
    "utf-16": TEXT.encode("utf-16"),
    "gzipped under a plain name": gzip.compress(TEXT.encode()),
    "gzipped in two members": gzip.compress(TEXT.encode()[:99]) + gzip.compress(TEXT.encode()[99:]),
    "whole numbers with a point": re.sub(r'(": -?\d+)', r"\1.0", TEXT).encode(),
    "numbers as text": re.sub(r'": (-?\d+)', r'": "\1"', TEXT).encode(),
    "raw tab": TEXT.replace("\\t", "\t").encode(),
    "raw quotes": TEXT.replace('\\"', '"').encode(),
    "trailing comma": TEXT.replace("}]}", "},]}").encode(),
    "words for numbers": first_args('"memory bandwidth (GB/s)": inf, "x": NaN, "y": -nan,'),
    "missing value": first_args('"Process Group Description": ,'),
    "windows path": first_args(r'"file": "C:\users\x\trace.json",'),
    "bytes that are no text": first_args('"x": "@",').replace(b"@", b"\xff\xfe"),
}


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("chunk", [1, 1 << 20])
def test_saved_forms_read_alike(tmp_path, monkeypatch, form, chunk):
    monkeypatch.setattr(trace, "CHUNK_CHARACTERS", chunk)
    profile = load_bytes(tmp_path, SAVED[form])
    assert (profile.summary.gpu_time_us, profile.summary.flops) == (68, STEP_FLOPS)
    assert nonzero(by(profile, "region", rank=3)) == {"learn": 1, 'é "😀" \\ \t': 1}


def test_the_kind_of_file_is_told_by_its_content(tmp_path):
    load_bytes(tmp_path, TEXT.encode(), "trace.tprof").save(tmp_path / "profile.json.gz")
    assert torchprof.load(tmp_path / "profile.json.gz").summary.kernels == 4


def test_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, gzip.compress(TEXT.encode()))
    os.close(writing)
    assert torchprof.load(f"/proc/self/fd/{reading}").summary.kernels == 4
    os.close(reading)


BAD = {
    "empty": (b"", "it is empty"),
    "blank": (b" \n", "it is empty"),
    "gzipped nothing": (gzip.compress(b""), "it is empty"),
    "cut short": (TEXT.encode()[:-1], "cut short"),
    "gzip cut short": (gzip.compress(TEXT.encode())[:-20], "cut short"),
    "gzip damaged": (gzip.compress(TEXT.encode())[:-8] + bytes(8), "gzip stream is damaged"),
    "text": (b"name,calls\n", "neither a .tprof file nor a JSON trace"),
    "pickle": (b"\x80\x04\x95\x00\x00\x00", "neither a .tprof file nor a JSON trace"),
    "other JSON": (b'{"model": "gpt2"}', "no traceEvents"),
    "numbers": (b"[1, 2]", "none of a PyTorch trace's events"),
    "a browser's": (json.dumps([span("v8", "Run", 1, 2)]).encode(), "none of a PyTorch trace's"),
    "malformed": (b'{"traceEvents": [{"ts": 1 2}]}', "not valid JSON at byte 26"),
    "two in one": (2 * TEXT.encode(), "not valid JSON|more text follows"),
    "newer": (b'{"schemaVersion": 2, "events": ', "schema version 2.*upgrade torchprof"),
    "deep": (first_args('"x": ' + "[" * 10**6), "limit of 64 levels"),
    "deep objects": (b'{"a":' * 10**6, "limit of 64 levels"),
    "bad rank": (TEXT.replace('"rank": 3', '"rank": []').encode(), r"distributedInfo\.rank"),
}


@pytest.mark.parametrize("form", BAD)
def test_bad_files_get_one_line(tmp_path, form):
    content, cause = BAD[form]
    with pytest.raises(torchprof.ProfileFileError, match=f"^cannot read .*/x: .*({cause})") as info:
        load_bytes(tmp_path, content, "x")
    assert "\n" not in str(info.value)


def test_missing_and_oversized_files(tmp_path, monkeypatch):
    with pytest.raises(torchprof.ProfileFileError, match="No such file"):
        torchprof.load(tmp_path / "huge.json")
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(trace.MAX_TEXT_BYTES + 1)
    with pytest.raises(torchprof.ProfileFileError, match="over the limit of 34,359,738,368"):
        torchprof.load(tmp_path / "huge.json")
    monkeypatch.setattr(trace, "MAX_EVENT_BYTES", 1 << 20)
    with pytest.raises(torchprof.ProfileFileError, match="limit of 1 MiB"):
        torchprof.load(write(tmp_path / "many.json", [op("a", 1, 1)] * 20_000))


def test_gzip_bombs_are_refused_in_bounded_memory_and_without_torch(tmp_path):
    fillings = {"name": b"a", "spaces": b" ", "events": json.dumps(op("a", 1, 1)).encode() + b","}
    for name, filling in fillings.items():
        start = b'{"traceEvents": [' + (b'{"name": "' if name == "name" else b"")
        member = gzip.compress(filling * ((1 << 24) // len(filling)))
        (tmp_path / name).write_bytes(gzip.compress(start) + 128 * member)  # 2 GiB
    code = """
        import re, sys, torchprof
        for name in ("name", "spaces", "events"):
            try:
                torchprof.load(name)
            except torchprof.ProfileFileError as error:
                print(error)
        print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        assert "torch" not in sys.modules
    """
    name, spaces, events, peak_kib = run_python(code, cwd=tmp_path).stdout.splitlines()
    assert "limit of 16 MiB" in name and "limit of 16 MiB" in spaces and "200 times" in events
    assert int(peak_kib) < 200 << 10


@pytest.mark.parametrize("tries", [100, pytest.param(400, marks=pytest.mark.long)])
def test_damage_anywhere_gives_a_profile_or_the_error(tmp_path, tries):
    torchprof.load(write(tmp_path / "theirs", EVENTS)).export_chrome_trace(tmp_path / "ours")
    chance, outcomes = random.Random(0), set()
    for _ in range(tries):
        content = bytearray((tmp_path / chance.choice(["theirs", "ours"])).read_bytes())
        at = chance.randrange(len(content))
        content[at : at + chance.randrange(4)] = chance.choice(
            [b"", b"-", b"9" * 14, b"e99", b'"', b"\\", b"[", b"}", b"\0", b","]
        )
        try:
            outcomes.add(type(str(load_bytes(tmp_path, content))))
        except torchprof.ProfileFileError:
            outcomes.add(torchprof.ProfileFileError)
    assert outcomes == {str, torchprof.ProfileFileError}


@pytest.mark.parametrize("terminal", [False, True])
@pytest.mark.parametrize("large", [False, True])
def test_progress_shows_for_large_files_on_a_terminal(tmp_path, monkeypatch, terminal, large):
    stderr = io.StringIO()
    stderr.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(trace, "PROGRESS_BYTES", 100 if large else 1 << 20)
    load_bytes(tmp_path, TEXT.encode(), "[red]\x1b.json")
    assert ("Reading '[red]\\x1b.json'" in stderr.getvalue()) == (terminal and large)
    assert bool(stderr.getvalue()) == (terminal and large)


def write_rank(path, rank, steps, **options):
    events = [event for step in steps for event in training_step(step, device=rank, **options)]
    return write(path, events, distributedInfo={"rank": rank, "world_size": 2})


@pytest.mark.parametrize("saved", [False, True])
def test_ranks(tmp_path, saved):
    paths = [
        write_rank(tmp_path / "b.json", 0, range(4), held=2048),
        write_rank(tmp_path / "rank_1/trace.json", 1, range(4), length=300),
    ]
    for path in paths * saved:
        torchprof.load(path).save(path.with_suffix(".tprof"))
    torchprof.load(tmp_path).save(tmp_path / "merged/job.tprof")
    for profile in (torchprof.load(tmp_path), torchprof.load(tmp_path / "merged/job.tprof")):
        summary = profile.summary
        assert (summary.steps, summary.wall_time_us, summary.flops) == (4, 3300, 8 * STEP_FLOPS)
        assert (summary.gpu_busy_us, summary.gpu_span_us) == (8 * 64, 2 * 3081)
        assert summary.peak_bytes == 4096 + 2048
        assert by(profile, "rank", figure="gpu_time_us") == {0: 4 * 68, 1: 4 * 68}
        assert by(profile, "rank", figure="bytes_at_peak") == {0: 4096 + 2048, 1: 4096 + 512}
        assert {(step.wall_time_us, step.gpu_time_us) for step in profile.steps} == {(300, 136)}
        warm = profile.without_warmup().summary
        assert 0 < warm.steps < 4 and warm.kernels == 8 * warm.steps
        assert warm.peak_bytes == summary.peak_bytes
        assert "sums over 2 ranks" in str(profile)
        with pytest.raises(ValueError, match="one rank's file"):
            profile.export_chrome_trace(tmp_path / "out")


def test_ranks_with_different_steps(tmp_path):
    write_rank(tmp_path / "0.json", 0, range(2))
    write_rank(tmp_path / "1.json", 1, range(3))
    profile = torchprof.load(tmp_path)
    assert (profile.summary.steps, profile.summary.kernels) == (3, 5 * 4)
    assert "different steps" in str(profile)


def test_cycles_add_up_in_order_and_strays_are_passed_over(tmp_path):
    write_rank(tmp_path / "a.json", 0, [8, 9])
    early = write_rank(tmp_path / "b.json", 0, [2, 3])
    (tmp_path / "b.json.gz").write_bytes(gzip.compress(early.read_bytes()))
    for name, content in {"config.json": "{}", "._a.json": "\0", "notes.txt": "x"}.items():
        (tmp_path / name).write_text(content)
    profile = torchprof.load(tmp_path)
    assert [step.index for step in profile.steps] == [2, 3, 8, 9]
    assert (profile.summary.wall_time_us, profile.summary.kernels) == (2200, 16)
    assert sum("passed over" in note for note in profile.quality.notes) == 2
    profile.export_chrome_trace(tmp_path / "all/trace.json")
    assert torchprof.load(tmp_path / "all").summary == profile.summary


def test_bad_folders(tmp_path):
    with pytest.raises(torchprof.ProfileFileError, match=r"no \.tprof file and no trace"):
        torchprof.load(tmp_path)
    (tmp_path / "1.json").write_text(TEXT[:200])
    with pytest.raises(torchprof.ProfileFileError, match=r"1\.json: it is cut short"):
        torchprof.load(tmp_path)
    with pytest.raises(torchprof.ProfileFileError, match=r"x\*: it has no \.tprof file"):
        torchprof.load(tmp_path / "x*")
    write_rank(tmp_path / "0.json", 0, [1])
    *_, damaged, missing = torchprof.load(tmp_path).quality.notes
    assert damaged.startswith("1.json is left out: it is cut short")
    assert missing == "nothing was read of rank 1, of 2 in all"
