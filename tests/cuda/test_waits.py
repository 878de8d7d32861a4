"""No wait for the GPU is endless, and CUPTI is finalized as its contract says."""

import os
import signal
import subprocess
import threading
import time

import pytest
import torch

from tests.api.sampled import run_until
from tests.cuda.standin import StandIn
from tests.support import isolated
from torchprof import GPUMemoryProfiler, Profiler, profile_model
from torchprof.record import subscriptions
from torchprof.record.engine import ENGINE
from torchprof.record.policies import on_demand, sampling


def wait_until(condition):
    while not condition():
        time.sleep(0.001)


@isolated
def test_stop_gives_up_on_work_that_never_ends_and_the_programs_error_comes_through(library):
    gpu, subscriptions.WAIT_S = StandIn(library), 0.1
    with pytest.raises(KeyError), Profiler() as profiler:
        gpu.launch()
        gpu.state.synchronize_hangs = True
        raise KeyError
    notes = " ".join(profiler.profile.quality.notes)
    assert "still running when stop gave up" in notes
    assert "CUPTI stays loaded" in notes
    assert profiler.profile.summary.kernels == 1
    gpu.call()
    assert (gpu.state.finalizers, gpu.state.subscribed) == (0, 0)

    gpu.state.synchronize_hangs = False
    wait_until(lambda: gpu.state.synchronized == 4)
    time.sleep(0.05)
    with Profiler() as later:
        gpu.launch()
    assert (later.profile.summary.kernels, later.profile.quality.notes) == (1, [])


@pytest.mark.parametrize("waiter", ["stop", "profile_model"])
@isolated
def test_the_first_ctrl_c_ends_a_wait(library, waiter):
    gpu, subscriptions.WAIT_S = StandIn(library), 3600
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def hang(_=None):
        gpu.state.synchronize_hangs = True
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()

    with pytest.raises(KeyboardInterrupt):
        if waiter == "stop":
            with Profiler():
                hang()
        else:
            profile_model(hang, torch.ones(1))
    assert not ENGINE.running()


@isolated
def test_threads_that_leave_the_driver_during_a_finalize_enter_it_too(library):
    gpu = StandIn(library)

    def poll_like_a_watchdog():
        wait_until(lambda: gpu.state.finalizers)
        threading.Thread(target=gpu.call, args=(b"cuEventQuery",)).start()
        wait_until(lambda: gpu.state.finalizers == 2)
        gpu.state.finalize_hangs = False

    gpu.state.finalize_hangs = True
    threading.Thread(target=poll_like_a_watchdog, daemon=True).start()
    with Profiler() as profiler:
        gpu.launch()
    assert (gpu.state.finalized, gpu.state.finalizers, gpu.state.unsafe_finalizes) == (1, 2, 0)
    assert profiler.profile.quality.notes == []


@isolated
def test_pythons_threads_launch_nothing_during_a_finalize(library):
    gpu, done = StandIn(library), threading.Event()

    def keep_launching():
        while not done.wait(0.0001):
            gpu.call()

    threading.Thread(target=keep_launching, daemon=True).start()
    for _ in range(10):
        with Profiler():
            time.sleep(0.005)
    done.set()
    assert gpu.state.finalized == 10
    assert gpu.state.finalizers <= 11  # on a busy machine, one may wait long for a core


@pytest.mark.parametrize(
    ("detach", "cause"), [(True, "another thread kept calling CUDA"), (False, "detach is off")]
)
@isolated
def test_cupti_stays_loaded_beside_a_native_thread_that_keeps_launching(library, detach, cause):
    gpu = StandIn(library)
    with Profiler(detach=detach) as profiler:
        threading.Thread(target=gpu.library.standin_launch_while_subscribed).start()
        time.sleep(0.05)
    assert (gpu.state.finalizers, gpu.state.subscribed) == (0, 0)
    assert gpu.state.freed_in_use == 0
    assert f"because {cause}" in " ".join(profiler.profile.quality.notes)


@isolated
def test_cupti_is_not_finalized_under_a_thread_that_sleeps_in_the_driver(library):
    gpu = StandIn(library)
    with Profiler() as profiler:
        gpu.state.call_hangs = True
        threading.Thread(target=gpu.call, args=(b"cuMemAlloc_v2",)).start()
        time.sleep(0.1)
    gpu.state.call_hangs = False
    assert (gpu.state.finalizers, gpu.state.subscribed) == (0, 0)
    assert "another thread kept calling CUDA" in " ".join(profiler.profile.quality.notes)
    with Profiler():
        gpu.launch()
    assert gpu.state.finalized == 1


@pytest.mark.parametrize("detach", [True, False])
@isolated
def test_nothing_is_freed_under_a_thread_that_waits_for_a_core(library, detach):
    gpu, core = StandIn(library), [min(os.sched_getaffinity(0))]

    def approach():
        os.sched_setaffinity(0, core)
        os.nice(19)
        gpu.library.standin_approach_callback()

    thread = threading.Thread(target=approach)
    spin = ["timeout", "60", "taskset", "-c", str(*core), "yes"]
    with subprocess.Popen(spin, stdout=subprocess.DEVNULL) as rival:
        with Profiler(detach=detach):
            thread.start()
            wait_until(lambda: gpu.state.on_their_way or not thread.is_alive())
        rival.terminate()
    thread.join()
    assert gpu.state.freed_in_use == 0
    with Profiler() as later:
        gpu.launch()
    assert (later.profile.summary.kernels, gpu.state.subscribed) == (1, 0)


def busy_with_a_finalize_due(library):
    """The next launch is to finalize CUPTI, and its wait for the GPU will hang."""
    on_demand.FIRST_QUIET_SPELL_S = 0.05
    gpu = StandIn(library)
    with GPUMemoryProfiler().profile_context():
        gpu.launch()
    wait_until(lambda: not gpu.state.kinds_enabled and not ENGINE.running())
    gpu.state.synchronize_hangs = True
    return gpu


@isolated
def test_a_launch_is_not_held_up_for_good_to_finalize_behind_a_posted_receive(library):
    gpu = busy_with_a_finalize_due(library)
    gpu.call()
    assert (gpu.state.finalizers, gpu.state.subscribed) == (0, 0)


@isolated
def test_a_start_that_meets_another_threads_finalize_records_the_gpu(library):
    gpu = busy_with_a_finalize_due(library)
    threading.Thread(target=gpu.call).start()  # which waits for the GPU, so as to finalize
    time.sleep(0.1)
    threading.Timer(0.3, setattr, (gpu.state, "synchronize_hangs", False)).start()
    with Profiler() as profiler:
        gpu.launch()
    assert profiler.profile.summary.kernels == 1


@isolated
def test_cupti_is_not_attached_behind_work_that_never_ends(library):
    gpu, subscriptions.WAIT_S = StandIn(library), 0.1
    gpu.state.synchronize_hangs = True
    with pytest.warns(RuntimeWarning, match="did not become idle"), Profiler() as profiler:
        assert not gpu.state.subscribed
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert (profiler.profile.summary.kernels, profiler.profile.summary.flops) == (None, 16)


@isolated
def test_sampling_goes_on_beside_receives_that_are_posted_across_steps(library):
    gpu, sampling.WAIT_S = StandIn(library), 0.1
    gpu.state.synchronize_hangs = True
    with pytest.warns(RuntimeWarning) as caught, Profiler(max_overhead_pct=1) as profiler:
        run_until(profiler, lambda: torch.ones(2, 2) @ torch.ones(2, 2), 3)
    assert any("never becomes idle" in str(warning.message) for warning in caught)
    summary = profiler.profile.summary
    assert summary.flops == 16 * summary.recorded_steps > 0
    assert gpu.state.finalizers == 0
