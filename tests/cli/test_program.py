"""`torchprof run` against `python` itself. These programs import no torch, and so are quick."""

import zipapp

import pytest

from tests.cli.support import python

NOTHING = "torchprof: nothing was recorded: this process never imported torch"
SHOW = """
import atexit, pickle, sys, threading, time
class Own: pass
def show(when):
    print(when, sys.argv, sys.path, __name__, pickle.dumps(Own))
print(__file__, __package__, __spec__ and __spec__.name, type(__loader__), type(__builtins__))
print(sorted(vars(sys.modules["__main__"])))
show("now")
print([name for name in ("numpy", "torch") if name in sys.modules])
atexit.register(show, "at exit")
threading.Thread(target=lambda: (threading.main_thread().join(), show("late"))).start()
"""
POOL = """
import multiprocessing, sys
def double(x): return 2 * x, sys.argv
if __name__ == "__main__":
    with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
        print(pool.map(double, [1, 2]))
"""


def assert_like_python(folder, *command, flags=()):
    theirs = python(*flags, *command, cwd=folder)
    ours = python(*flags, "-m", "torchprof", "run", *command, cwd=folder)
    errors, _, last_words = ours.stderr.partition(NOTHING)
    assert last_words.count("\n") == 1, ours.stderr
    assert (ours.returncode, ours.stdout, errors) == (
        theirs.returncode,
        theirs.stdout,
        theirs.stderr,
    )
    return theirs


@pytest.mark.parametrize(
    "command",
    [
        ["app/show.py", "-o", "x", "--force", "--no", "-h", "-m", "--", "a b", ""],
        ["./app/../app/show.py", "--", "-x"],
        ["link.py"],
        ["-m", "app.show", "--stacks", "--", "1"],
        ["-m", "app"],
        ["app", "1"],
        ["app.pyz"],
    ],
    ids=" ".join,
)
def test_the_program_sees_what_python_would_show_it(tmp_path, command):
    (tmp_path / "app").mkdir()
    for name in ("show.py", "__main__.py"):
        (tmp_path / "app" / name).write_text(SHOW)
    (tmp_path / "link.py").symlink_to("app/show.py")
    zipapp.create_archive(tmp_path / "app")
    assert "at exit" in assert_like_python(tmp_path, *command).stdout


def test_a_safe_path_stays_safe(tmp_path):
    (tmp_path / "show.py").write_text(SHOW)
    assert "at exit" in assert_like_python(tmp_path, "show.py", flags=["-P"]).stdout


@pytest.mark.parametrize(
    ("source", "status"),
    [
        (b"import sys; sys.exit(7)", 7),
        (b"raise SystemExit('a message')", 1),
        (b"def f(): raise ValueError('its own')\ntry: 1 / 0\nfinally: f()", 1),
        (b"open('missing')", 1),
        (b"raise BrokenPipeError", 1),
        (b"def (:\n", 1),
        (b"raise KeyboardInterrupt", -2),
        (b"import sys; sys.excepthook = lambda *e: print(e[0], sys.exc_info()); 1 / 0", 1),
        (b"# coding: latin-1\r\nprint(ascii('\xe9'))\r\n", 0),
        (b"\xef\xbb\xbfimport os\nif os.fork(): print(os.wait()[1])", 0),
        (b"import sys; sys.stdout.close(); sys.stderr = None", 0),
    ],
)
def test_it_ends_as_under_python(tmp_path, source, status):
    (tmp_path / "end.py").write_bytes(source)
    assert assert_like_python(tmp_path, "end.py").returncode == status


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("target", [["pool.py"], ["-m", "pool"]], ids=" ".join)
def test_multiprocessing(tmp_path, target, method):
    (tmp_path / "pool.py").write_text(POOL)
    assert "(4, " in assert_like_python(tmp_path, *target, method).stdout
