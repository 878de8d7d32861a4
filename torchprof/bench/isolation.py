"""Runs a case in a process of its own, which may raise, crash or hang.

The process is a fork, which spares each case the import of torch. That is safe as long as the
parent runs no operator and never starts CUDA, so it does not even import torchao.
"""

import contextlib
import ctypes
import faulthandler
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

from torchprof.bench.case import Case, CaseError, Outcome
from torchprof.bench.measure import measure

TIME_LIMIT_S = 900
POLL_S = 0.1
MAX_ERROR_CHARACTERS = 500
PR_SET_PDEATHSIG = 1
STDOUT, STDERR = 1, 2


def _describe(error: BaseException) -> str:
    if isinstance(error, CaseError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split())[:MAX_ERROR_CHARACTERS]
    return f"{type(error).__name__}: {message} ({place.filename}:{place.lineno})"


def _child(case: Case, stem: Path, import_from: Sequence[Path], parent: Connection) -> None:
    """Sends outcomes, and last the error's text or None."""
    # So that whatever the case starts, such as compilers, can be ended with it. A new session
    # would also get a share of the CPU of its own, which changes timings on a busy machine.
    os.setpgrp()
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    os.dup2(STDERR, STDOUT)  # stdout is for the table
    sys.stdout = sys.stderr
    faulthandler.enable(STDERR)
    sys.path[:0] = map(str, import_from)
    failure = None
    try:
        for outcome in measure(case, stem):
            parent.send(outcome)
    except BaseException as error:
        failure = _describe(error)
    sys.stderr.flush()
    parent.send(failure)


def _death(status: int) -> str:
    if status >= 0:
        return f"its process exited early, with status {status}"
    hint = "; it may have run out of memory" if status == -signal.SIGKILL else ""
    return f"its process died of signal {-status} ({signal.strsignal(-status)}){hint}"


def _follow(case: Case, process: BaseProcess, child: Connection) -> Outcome:
    outcome = Outcome(case)
    deadline = time.monotonic() + TIME_LIMIT_S
    while time.monotonic() < deadline:
        # The pipe's end would not tell of a death: the case's own children hold it open too.
        status = process.exitcode
        if child.poll(POLL_S):
            message = child.recv()
            if not isinstance(message, Outcome):
                return replace(outcome, error=message)
            outcome = message
        elif status is not None:
            return replace(outcome, error=_death(status))
    return replace(outcome, error=f"it did not finish in {TIME_LIMIT_S} s, and was ended")


def run_apart(case: Case, stem: Path, import_from: Sequence[Path]) -> Outcome:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_child, args=(case, stem, import_from, sender))
    with receiver, sender:
        process.start()
        assert process.pid
        try:
            return _follow(case, process, receiver)
        finally:
            process.kill()  # it may not have its own group yet
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
