"""Moves a sampler's clock, so that no test waits for a window."""

SECOND = 10**9


def advance(profiler, seconds):
    profiler._sampler.log.shift_ns += round(seconds * SECOND)


def run_until(profiler, step, windows, call_step=True):
    """An hour passes after each window, unseen by any step, and the next follows at once."""
    sampler = profiler._sampler
    while (seen := sampler.budget.windows) < windows:
        assert sampler.log.count < 20_000, "no window comes"
        sampler.log.zero_bits = 2
        step()
        if call_step:
            profiler.step()
        if sampler.budget.windows > seen:
            sampler._earlier_ns += 3600 * SECOND
