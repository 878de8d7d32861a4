"""A signal's handler may raise, or use the profiler, at any moment of a start, step or stop."""

import contextlib
import dis
import faulthandler
import itertools
import random
import signal
import sys
import time
import warnings

import pytest
import torch
from torch import nn
from torch.profiler import schedule

from tests.stress.traces_left import traces_left, wait_for
from tests.support import ROOT, isolated
from torchprof import GPUMemoryProfiler, Profiler
from torchprof.record import signals
from torchprof.record.engine import ENGINE
from torchprof.record.lock import locked

OPTIONS = [
    {},
    {"schedule": schedule(wait=1, warmup=1, active=2), "timeline": "full"},
    {"max_overhead_pct": 50, "output": "saved.tprof"},
]


@contextlib.contextmanager
def signal_at(moment):
    """Counts the moments at which a handler can run: as a call begins, and after one of C."""
    moments = itertools.count()

    def watch(frame, event, _):
        ours = frame.f_code.co_filename.startswith(str(ROOT / "torchprof"))
        # Closing a generator counts as a call too, but it looks for no signal.
        begins = event == "call" and frame.f_code.co_code[frame.f_lasti] == dis.opmap["RESUME"]
        if ours and (begins or event == "c_return") and next(moments) == moment:
            signal.raise_signal(signal.SIGUSR1)

    sys.setprofile(watch)
    try:
        yield moments
    finally:
        sys.setprofile(None)


def interrupt(profiler, regions):
    raise KeyboardInterrupt


def read(profiler, regions):
    with regions.profile_context("handler"), Profiler():
        assert profiler.profile.summary.wall_time_us >= 0


def stop_and_read(profiler, regions):
    profiler.stop()
    assert profiler.profile.summary.wall_time_us >= 0


def job(options, handler, moment):
    """Returns how many moments it had."""
    profiler, regions, model = Profiler(**options), GPUMemoryProfiler(), nn.Linear(2, 2)
    handled = []
    signal.signal(signal.SIGUSR1, lambda *_: (handled.append(1), handler(profiler, regions)))
    try:
        with signal_at(moment) as moments:
            with profiler:
                for _ in range(12 if options else 2):
                    model(torch.ones(2))
                    profiler.step()
                assert profiler.profile.summary.wall_time_us >= 0
            with regions, regions.profile_context():
                pass
    except KeyboardInterrupt:
        assert handler is interrupt
        count = moment
    else:
        count = next(moments)
        assert handled == [1] * (count > moment >= 0)
        assert handler is not interrupt or not handled
    profiler.stop()
    regions.__exit__()
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    return count


@pytest.mark.parametrize("samples", [2, pytest.param(40, marks=pytest.mark.long)])
@pytest.mark.parametrize("handler", [interrupt, read, stop_and_read])
@isolated
def test_a_handler_runs_once_and_leaves_nothing_behind(handler, samples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", ".*Error[(]")
    chance, before = random.Random(0), traces_left()
    for options in OPTIONS:
        for moment in chance.sample(range(job(options, handler, -1)), samples):
            job(options, handler, moment)
            wait_for(before, (options, moment))
    with Profiler() as profiler:
        nn.Linear(4, 4, bias=False)(torch.ones(3, 4))
    assert profiler.profile.summary.flops == 2 * 3 * 4 * 4


@isolated
def test_an_interrupt_in_a_start_leaves_nothing_recording():
    def interrupted(step):
        signal.raise_signal(signal.SIGINT)
        return torch.profiler.ProfilerAction.RECORD

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), Profiler(schedule=interrupted):
        pytest.fail("the interrupt was lost")
    assert not ENGINE.running()


@isolated
def test_a_second_interrupt_gets_through_a_stop_that_hangs(monkeypatch):
    monkeypatch.setattr(signals, "PATIENCE_S", 0.01)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    reached = []
    with pytest.raises(KeyboardInterrupt), locked():
        for attempt in range(2):
            signal.raise_signal(signal.SIGINT)
            reached.append(attempt)
            time.sleep(0.02)
    assert reached == [0]


@isolated
def test_a_handler_in_c_stays_in_place(tmp_path):
    calls = []
    signal.signal(signal.SIGUSR1, handler := lambda *_: calls.append(1))
    with (tmp_path / "stacks").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file)
        with Profiler():
            pass
        signal.raise_signal(signal.SIGUSR1)
    assert (signal.getsignal(signal.SIGUSR1), calls) == (handler, [])
    assert "most recent call first" in (tmp_path / "stacks").read_text()
