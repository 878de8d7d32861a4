"""A language model's time to its first token, and for each after that, without the profiler."""

from torchprof.analysis import generation as passes
from torchprof.analysis.report.model import Report
from torchprof.analysis.report.section import Section
from torchprof.analysis.run_time import per_second
from torchprof.data.run_steps import DECODE, PREFILL
from torchprof.data.units import count, duration, number


def generation(report: Report) -> Section:
    kinds = {one.kind: one for one in (report, *report.others)}
    slowdowns = (kinds[kind].true.slowdown if kind in kinds else 1 for kind in (PREFILL, DECODE))
    found = passes.generation(report.steady, *slowdowns)
    if found is None:
        return Section(figures={"language_model": None})
    rate = per_second(report.steady, DECODE)["tokens"]
    rate = rate * kinds[DECODE].true.speedup if rate and DECODE in kinds else rate
    cold = " (with warm-up)" * (PREFILL in kinds and kinds[PREFILL].is_first_call)
    first = f"{duration(found.prefill_us)} to the first token{cold}, then " * bool(found.prefills)
    text = f"Generation: {first}{duration(found.token_us)} a token"
    text += f", or {number(rate)} tokens a second over all sequences." if rate else "."
    if by_context := found.by_context:
        short, long = by_context
        text += (
            f" A token takes {duration(short.time_us)} at a context of "
            f"{count(short.cache_length)}, and {duration(long.time_us)} at "
            f"{count(long.cache_length)}."
        )
    if passes.has_second_model(report.steady):
        text += " Two models take turns. If one drafts tokens for the other, fewer come out."
    figures = {
        "time_to_first_token_us": found.prefill_us,
        "time_per_token_us": found.token_us,
        "tokens_per_s": rate,
        "by_context": [
            {"context": one.cache_length, "time_us": one.time_us} for one in by_context or ()
        ],
    }
    return Section([text], {"language_model": figures}, title="Generation")
