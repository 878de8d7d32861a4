"""Steps whose work is deferred come out as those of a tracker that records, which defers none."""

import contextlib
import gc
import os
import random
import time

import numpy as np
import pytest
import torch
from torch import nn

from tests.record.test_random_loops import LOOPS, Loop
from torchprof import Profiler, _core, request
from torchprof.data.step_kinds import TRACKED_STEP
from torchprof.record.light import sampler

EXACT = ["index", "kind", "end", "closed", "runs_on", "thread", "samples", "tokens", "context"]
PHASES = ["data_ns", "forward_ns", "backward_ns", "optimizer_ns"]


@contextlib.contextmanager
def beside_a_recording():
    """Gives a tracker that defers and one that does not, which hear of the same moments."""
    with Profiler() as profiler:
        tracker = _core.StepTracker()
        light = sampler.new(tracker)
        light.start()
        tracker.start(True)
        try:
            yield tracker, profiler._session.tracker
        finally:
            tracker.stop()
            light.stop()


def steps_of(tracker):
    return np.frombuffer(tracker.read(), TRACKED_STEP)


def assert_same_steps(tracker, recording):
    steps, expected = steps_of(tracker), steps_of(recording)
    assert not recording.deferred_steps
    assert steps[EXACT].tolist() == expected[EXACT].tolist()
    later = expected["start"] > expected["start"].min()
    assert steps["start"][later].tolist() == expected["start"][later].tolist()
    assert steps["has_phases"].tolist() == expected["has_phases"].tolist()
    for phase in PHASES:  # each light level reads the clock for itself
        assert (steps[phase] > 0).tolist() == (expected[phase] > 0).tolist()
        assert np.median(abs(steps[phase] - expected[phase])) < 20_000


class Program:
    def __init__(self):
        self.model, self.critic = nn.Linear(4, 4), nn.Linear(4, 1)
        self.tokens = nn.Embedding(4, 2)
        self.optimizers = [torch.optim.SGD(m.parameters(), 0.0) for m in (self.model, self.critic)]

    def train(self, size=2):
        self.model.train()(torch.ones(size, 4)).sum().backward()
        self.optimizers[0].step()

    def train_both(self, size=2):
        for optimizer in reversed(self.optimizers):
            self.critic(self.model.train()(torch.ones(size, 4))).sum().backward()
            optimizer.step()

    @torch.no_grad()
    def infer(self, size=2):
        self.model.eval()(torch.ones(size, 4))

    @torch.no_grad()
    def generate(self, size=2):
        for length in [size + 1] + [1] * 9:
            self.tokens(torch.ones(1, length, dtype=torch.long))

    def collect(self, size=2):
        self.train(size)
        gc.collect(0)

    def serve(self, size=2):
        with request("answer"):
            self.infer(size)


@pytest.mark.parametrize("piece", ["train", "train_both", "infer", "generate", "collect"])
def test_most_of_a_loop_is_deferred_whatever_its_batches(piece):
    run = getattr(Program(), piece)
    with beside_a_recording() as (tracker, recording):
        for number in range(200):
            run(2 + number % 5)
        assert tracker.deferred_steps > tracker.count / 3
        assert_same_steps(tracker, recording)
        assert steps_of(tracker)["gc_ns"].any() or piece != "collect"
        assert (steps_of(tracker)["gc_ns"] == steps_of(recording)["gc_ns"])[1:].all()


@pytest.mark.parametrize("seed", range(12))
def test_programs_that_change_at_random_are_read_at_random(seed):
    chance, program = random.Random(seed), Program()
    pieces = ["train", "train_both", "infer", "generate", "collect", "serve"]
    with beside_a_recording() as (tracker, recording):
        for piece in chance.choices(pieces, k=12):
            for _ in range(chance.choice([1, 4, 40])):
                getattr(program, piece)(chance.randint(2, 5))
                if chance.random() < 0.05:
                    assert tracker.count == recording.count
            time.sleep(chance.choice([0, 0, 0.06]))
        assert tracker.deferred_steps
        steps, expected = steps_of(tracker), steps_of(recording)
        of_loop = [rows[rows["thread"] != 0][EXACT].tolist() for rows in (steps, expected)]
        assert len(steps) == len(expected) and of_loop[0] == of_loop[1]


@pytest.mark.parametrize("loop", random.Random(1).sample(LOOPS, 30), ids=str)
def test_training_loops_of_common_pieces(loop):
    with beside_a_recording() as (tracker, recording):
        Loop().run(*loop)
        assert_same_steps(tracker, recording)


def test_marked_steps_keep_their_kinds_and_counts():
    program = Program()
    with beside_a_recording() as (tracker, _):
        for number in range(100):
            program.infer()
            tracker.step(b"late" if number >= 60 else b"early", number, 2 * number)
    steps = np.sort(steps_of(tracker), order="end")
    assert tracker.deferred_steps > 50
    assert steps[["samples", "tokens"]].tolist() == [(n, 2 * n) for n in range(100)]
    assert (steps["kind"] - steps["kind"][0]).tolist() == [0] * 60 + [1] * 40


def test_a_servers_work_between_steps_is_not_taken_for_idle_time():
    program = Program()
    with beside_a_recording() as (tracker, recording):
        for _ in range(60):
            program.infer()
            time.sleep(0.003)
            until = time.thread_time() + 0.003
            while time.thread_time() < until:
                pass
        idle_ns, expected_ns = tracker.totals()[5], recording.totals()[5]
    assert tracker.deferred_steps > 20
    assert idle_ns == pytest.approx(expected_ns, rel=0.1) and expected_ns > 60 * 2e6


def test_a_policy_is_woken_at_the_very_step_that_it_asks_for():
    program, woken = Program(), []
    with beside_a_recording() as (tracker, _):
        tracker.wake = lambda *_: woken.append(tracker.count)
        for number in range(300):
            tracker.wake_at_count, tracker.zero_bits = 77, 5 if number > 100 else -1
            program.train()
    by_hash = [n for n in range(102, 301) if n * 0x9E3779B97F4A7C15 % 2**64 < 2**59]
    assert tracker.deferred_steps > 200 and woken == [77, *by_hash]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_the_steps_so_far():
    program = Program()
    with beside_a_recording() as (tracker, _):
        for _ in range(20):
            program.train()
        if not (child := os.fork()):
            os._exit(tracker.count)
        assert tracker.deferred_steps and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 20
