"""top, capture and the control socket, against running jobs."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch

from tests.cli.support import cli, refusal
from tests.live.support import (
    FORWARD,
    TORCHPROF,
    TRAINING,
    environment,
    eventually,
    running,
    started,
    write,
)
from tests.support import by, isolated, nonzero, threads_and_files
from torchprof import Profiler, load
from torchprof.live import client, folder
from torchprof.live.agent import Agent
from torchprof.live.protocol import REFUSAL, AskCapture
from torchprof.record.engine import ENGINE

JOB = """
import gc, multiprocessing

def trainer(model):
    import torch
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    while not os.path.exists("stop"):
        train(1, model, pause=0.005, accumulate=3)
        if os.path.exists("stall"):
            os.remove("stall")
            time.sleep(2)
        optimizer.step()

def server(model):
    infer(2, model)
    while not os.path.exists("stop"):
        time.sleep(0.2)
        if os.path.exists("requests"):
            os.remove("requests")
            gc.collect(0)  # which is no sign that a step is under way
            infer(4, model)

if __name__ == "__main__":
    model, fork = build(), multiprocessing.get_context("fork")
    for target in (trainer, server):
        (child := fork.Process(target=target, args=(model,), name=target.__name__)).start()
        print(child.pid, flush=True)
"""


STALLING = """
import torch
model = build()
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
while not os.path.exists("stop"):
    train(1, model, pause=0.005)
    if os.path.exists("stall"):
        time.sleep(float(open("stall").read()))
        os.remove("stall")
    optimizer.step()
"""


def stall(folder, pid, seconds):
    """Waits for a few steps on either side of it."""
    before = steps(pid)
    eventually(lambda: steps(pid) > before + 3)
    (folder / "next").write_text(str(seconds))
    (folder / "next").rename(folder / "stall")
    eventually(lambda: not (folder / "stall").exists())
    before = steps(pid)
    eventually(lambda: steps(pid) > before + 3)


def statuses(pid):
    return {status.pid: status for status in client.statuses(client.of_process(pid)).values()}


def steps(pid):
    return sum(kind.steps for status in statuses(pid).values() for kind in status.kinds)


def state(pid):
    return getattr(statuses(pid).get(pid), "state", None)


@contextlib.contextmanager
def capturing(pid, *options, cwd):
    command = [*TORCHPROF, "capture", str(pid), *options]
    with subprocess.Popen(command, cwd=cwd, env=environment()) as process:
        try:
            eventually(lambda: state(pid) == "capturing")
            yield process
        finally:
            process.kill()


@pytest.mark.long
def test_an_idle_job_of_a_trainer_and_a_server(tmp_path, capsys, sockets):
    write(tmp_path, "job.py", JOB)
    out = tmp_path / "c.tprof"
    with running("--idle", "job.py", cwd=tmp_path) as job:
        eventually(lambda: (tmp_path / "out").read_text().count("\n") == 2)
        trainer, server = map(int, (tmp_path / "out").read_text().split())
        eventually(lambda: steps(trainer) > 20 and steps(server) == 2)

        (tmp_path / "stall").touch()
        eventually(lambda: f"of {trainer} took 2." in cli(capsys, "top", job.pid, "--once").out)
        shown = cli(capsys, "top", "--once").out
        for text in (f"Job {job.pid}", f"{trainer} trainer   idle", "resident", "inference"):
            assert text in shown

        # Whole steps, of three batches each, from a process whose sibling takes none.
        said = cli(capsys, "capture", job.pid, "--steps", 2, "-o", out).err
        assert f"process {server} was not captured: it took no step" in said
        profile = load(out)
        assert profile.summary.flops == 2 * 3 * TRAINING
        assert profile.summary.steps == profile.without_warmup().summary.recorded_steps == 2
        assert by(profile, "module", "process")["Linear", trainer] == 2 * 3
        profile.export_chrome_trace(tmp_path / "trace.json")

        # A server's last step is over although no next one has begun.
        with capturing(server, "--steps", "4", "-o", out, cwd=tmp_path) as capture:
            assert "under way" in refusal(capsys, "capture", server, "-o", out)
            time.sleep(0.5)
            (tmp_path / "requests").touch()
            assert capture.wait(60) == 0
        assert (load(out).summary.steps, load(out).summary.flops) == (4, 4 * FORWARD)
        assert not list(tmp_path.glob("c.process*"))

        cli(capsys, "capture", job.pid, "--seconds", 0.3, "-o", out)
        profile = load(out)
        right = {trainer: profile.summary.steps * 3 * TRAINING}
        assert nonzero(by(profile, "process", figure="flops")) == right

        with capturing(trainer, "--steps", "1000000", "-o", out, cwd=tmp_path) as capture:
            before = steps(trainer)
            eventually(lambda: steps(trainer) > before + 10)
            capture.send_signal(signal.SIGINT)
            assert capture.wait(60) == 0
        assert load(out).summary.steps > 1
        with capturing(trainer, "--steps", "1000000", "-o", out, cwd=tmp_path):
            pass  # its client is killed
        eventually(lambda: state(trainer) == "idle")

        (tmp_path / "stop").touch()
        assert job.wait(60) == 0
    profile = load(tmp_path / "p.tprof")
    assert (profile.summary.recorded_steps, profile.summary.steps > 20) == (0, True)
    notes = " ".join(profile.quality.notes)
    assert "--idle only times the steps" in notes
    assert "capture ran meanwhile" in notes
    assert "no module" not in notes
    assert not list(sockets.iterdir())


@pytest.mark.long
def test_the_steps_that_a_capture_slows_are_not_the_jobs_slow_steps(tmp_path, capsys):
    write(tmp_path, "job.py", STALLING)
    with running("--idle", "job.py", cwd=tmp_path) as job:
        eventually(lambda: steps(job.pid) > 20)
        with capturing(job.pid, "--steps", "1000000", "-o", "c.tprof", cwd=tmp_path) as capture:
            stall(tmp_path, job.pid, 0.8)
            capture.send_signal(signal.SIGINT)
            assert capture.wait(60) == 0
        eventually(lambda: state(job.pid) == "idle")
        before = steps(job.pid)
        eventually(lambda: steps(job.pid) > before + 10)
        stall(tmp_path, job.pid, 0.4)
        (tmp_path / "stop").touch()
        assert job.wait(60) == 0
    slowest = load(tmp_path / "p.tprof").to_dict()["slow_steps"][0]
    assert 0.4e6 < slowest["wall_time_us"] < 0.8e6
    assert max(step.wall_time_us for step in load(tmp_path / "c.tprof").steps) > 0.8e6


@contextlib.contextmanager
def agent_here():
    with Profiler() as profiler:
        agent = Agent("0" * 16, lambda: {"process_name": "here"}, 0)
        agent.session = profiler._session
        agent.start()
        try:
            yield profiler, *folder.addresses()
        finally:
            agent.stop()


def send(address, data):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(30)
    connection.connect(str(address.path))
    with contextlib.suppress(ConnectionError):
        connection.sendall(data)
    return connection


def answer(address, data):
    with send(address, data) as connection, contextlib.suppress(ConnectionError):
        return connection.recv(100)
    return b""


def test_silent_clients_and_nonsense_leave_it_answering(sockets):
    before = threads_and_files()
    with agent_here() as (_, address), contextlib.ExitStack() as silent:
        for _ in range(40):
            silent.enter_context(send(address, b'{"type":'))
        for nonsense in (
            b"\xff\x00\n",
            b"[" * 200 + b"\n",
            b'{"type": "eval", "code": "1"}\n',
            b'{"type": "capture", "job": "../../../a", "steps": 1}\n',
            b'{"type": "capture", "job": "0000000000000000", "steps": -1}\n',
            b'{"type": "capture", "job": "0000000000000000"}\n',
        ):
            assert answer(address, nonsense).startswith(REFUSAL)
        assert answer(address, b"x" * 100_000) == b""
        send(address, b'{"type": "status"}\n').close()
        assert state(os.getpid()) == "recording"
    assert not list(sockets.iterdir())
    assert threads_and_files() == before


def test_a_capture_beside_a_full_recording_leaves_that_whole():
    model = torch.nn.Linear(8, 8)
    with agent_here() as (profiler, address), torch.no_grad():
        connection, count = client.ask(address, AskCapture("0" * 16, steps=3)), 0
        connection.setblocking(False)
        while True:
            model(torch.ones(1, 8))
            count += 1
            time.sleep(0.01)
            with contextlib.suppress(BlockingIOError):
                assert connection.recv(1) == b"P"
                break
        connection.close()
        assert len(ENGINE.subscriptions) == 1
    assert profiler.profile.summary.flops == count * FORWARD
    assert profiler.profile.summary.steps == count


@pytest.mark.skipif(os.geteuid() != 0, reason="it must be able to act as another user")
@isolated
def test_another_user_gets_no_answer_even_inside_the_folder(sockets):
    with agent_here() as (_, address):
        for path in (sockets, address.path):
            path.chmod(0o777)
        if not (child := os.fork()):
            try:
                os.setuid(65534)
                os._exit(answer(address, b'{"type": "status"}\n') != b"")
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert answer(address, b'{"type": "status"}\n')


def test_a_folder_that_others_can_enter_is_not_used(sockets, capsys):
    sockets.chmod(0o755)
    with pytest.warns(RuntimeWarning, match="only this user can enter"):
        Agent("0" * 16, dict, 0).start()
    assert not list(sockets.iterdir())
    assert "only this user can enter" in refusal(capsys, "top")


def test_what_dead_jobs_left_is_cleared_away(sockets, capsys):
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(sockets / "abc.1.0.0.sock"))
    (sockets / "abc.99999999.log").touch()
    assert "No job" in cli(capsys, "top", "--once").out
    assert not list(sockets.iterdir())


def test_wrong_use(tmp_path, capsys):
    out = tmp_path / "c.tprof"
    assert "no process 99999999" in refusal(capsys, "capture", 99999999, "-o", out)
    assert "no process id" in refusal(capsys, "capture", "train", "-o", out)
    assert "not allowed" in refusal(capsys, "capture", 1, "--steps=1", "--seconds=1", "-o", out)
    assert "above 0" in refusal(capsys, "capture", 1, "--seconds=nan", "-o", out)
    assert "is a folder" in refusal(capsys, "capture", 99999999, "-o", tmp_path)
    assert "does not exist" in refusal(capsys, "top", 99999999)
    assert "was not started by" in refusal(capsys, "top", os.getpid())
    assert "is no file" in refusal(capsys, "top", tmp_path / "missing")
    (tmp_path / "a\x1b.tprof").write_text("damaged")
    assert "a\\x1b.tprof   cannot be read" in cli(capsys, "top", tmp_path, "--once").out


PLAIN = """
import torch
model = build()
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
print("ready", flush=True)
while True:
    train(1, model, pause=0.005, accumulate=2)
    optimizer.step()
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="it needs sys.remote_exec")
def test_a_process_that_was_started_without_us(tmp_path, capsys, sockets):
    write(tmp_path, "job.py", PLAIN)
    with started(sys.executable, "job.py", cwd=tmp_path) as job:
        eventually((tmp_path / "out").read_text)
        for _ in range(2):
            cli(capsys, "capture", job.pid, "--steps", 3, "-o", tmp_path / "c.tprof")
            assert load(tmp_path / "c.tprof").summary.flops == 3 * 2 * TRAINING
            eventually(lambda: not list(sockets.iterdir()))
        assert job.poll() is None


RANKS = """
def rank(number):
    import torch, torch.distributed as dist
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=number, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(build())
    optimizer, stop = torch.optim.SGD(model.parameters(), lr=0.0), torch.zeros(1)
    while not stop:
        train(1, model, pause=0.02)
        dist.all_reduce(stop.fill_(os.path.exists("stop")))
        optimizer.step()
    del model
    dist.destroy_process_group()

if __name__ == "__main__":
    import torch.multiprocessing
    torch.multiprocessing.spawn(rank, nprocs=2)
"""


@pytest.mark.long
def test_a_capture_of_sampled_ranks(tmp_path, capsys):
    write(tmp_path, "job.py", RANKS)
    with running("--max-overhead", "1", "job.py", cwd=tmp_path) as job:
        eventually(lambda: steps(job.pid) > 100)
        assert "rank 1" in cli(capsys, "top", job.pid, "--once").out
        cli(capsys, "capture", job.pid, "--steps", 6, "--counters", "-o", tmp_path / "c.tprof")
        (tmp_path / "stop").touch()
        assert job.wait(120) == 0
    profile = load(tmp_path / "c.tprof")
    assert torch.cuda.is_available() or "need an NVIDIA GPU" in " ".join(profile.quality.notes)
    assert by(profile, "rank", figure="flops") == {0: 6 * TRAINING, 1: 6 * TRAINING}
    assert profile.summary.steps == 6
    assert "Rank (of 2" in str(profile)
    whole = load(tmp_path / "p.tprof").summary
    assert 0 < whole.recorded_steps < whole.steps


REQUESTS = """
import asyncio, torchprof

async def serve(model):
    while True:
        with torchprof.request("/embed"):
            await asyncio.sleep(0.002)
            infer(2, model)
        await asyncio.sleep(0.01)

asyncio.run(serve(build()))
"""


@pytest.mark.long
@pytest.mark.parametrize("child", [False, True])
def test_a_capture_of_requests(tmp_path, capsys, child):
    write(tmp_path, "job.py", REQUESTS)
    command = ["sh", "-c", "python job.py"] if child else ["job.py"]
    with running("--idle", *command, cwd=tmp_path) as job:
        eventually(lambda: steps(job.pid) > 10)
        assert "/embed" in cli(capsys, "top", job.pid, "--once").out
        cli(capsys, "capture", job.pid, "--steps", 6, "-o", tmp_path / "c.tprof")
    profile = load(tmp_path / "c.tprof")
    assert {kind.name: kind.steps for kind in profile.step_kinds} == {"/embed": 6}
    assert profile.summary.flops == 6 * 2 * FORWARD
