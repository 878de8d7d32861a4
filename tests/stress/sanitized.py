"""Builds a copy of the package under sanitizers, and runs modules of the tests against it."""

import functools
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import ROOT

ALLOCATORS = ("malloc", "calloc", "realloc", "aligned_alloc")
ADDRESS, THREAD = "address,undefined", "thread"
# Python and torch are not built with them, and never free all that they hold.
OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:alloc_dealloc_mismatch=0",
    "UBSAN_OPTIONS": "print_stacktrace=1",
    "TSAN_OPTIONS": "ignore_noninstrumented_modules=1:allocator_may_return_null=1:die_after_fork=0"
    ":report_thread_leaks=0:report_signal_unsafe=0",
    "PYTHONMALLOC": "malloc",
}


def _output(*command, **options):
    return subprocess.check_output(command, text=True, **options).strip()


@functools.cache
def _build(sanitizers):
    kept = tempfile.TemporaryDirectory()
    folder = Path(kept.name)
    shutil.copytree(ROOT / "torchprof", folder / "torchprof", ignore=lambda *_: ["__pycache__"])
    allocator = folder / "allocator.o"
    _output("cc", "-c", "-fPIC", Path(__file__).with_name("failing_allocator.c"), "-o", allocator)
    linking = " ".join([str(allocator), *(f"-Wl,--wrap={name}" for name in ALLOCATORS)])
    _output(
        *(sys.executable, "setup.py", "-q", "build_ext", "--force"),
        *("--build-lib", folder, "--build-temp", folder / "objects"),
        cwd=ROOT,
        env=os.environ | {"TORCHPROF_SANITIZE": sanitizers, "LDFLAGS": linking},
    )
    (folder / "tests").symlink_to(ROOT / "tests")
    return kept


def run_module(sanitizers, module, *arguments):
    """With None, against the usual build."""
    command, folder, environment = [sys.executable, "-m", module, *map(str, arguments)], ROOT, {}
    if sanitizers:
        folder = _build(sanitizers).name
        libraries = ("libtsan.so" if sanitizers == THREAD else "libasan.so", "libstdc++.so")
        preloaded = " ".join(_output("cc", f"-print-file-name={name}") for name in libraries)
        # Older sanitizers cannot map their shadow under new kernels' address randomisation.
        command = ["setarch", platform.machine(), "-R", "env", f"LD_PRELOAD={preloaded}", *command]
        environment = OPTIONS
    # LLVM's OpenMP keeps the workers of a thread that has ended, which would pass for a leak.
    environment = os.environ | environment | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-20_000:]
    assert "Sanitizer:" not in result.stderr, result.stderr[-20_000:]
    return result
