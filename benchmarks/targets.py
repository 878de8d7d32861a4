"""A figure beside the bounds that it should keep."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    name: str
    figure: float | None  # None where it was not measured
    at_most: float | None = None
    at_least: float | None = None
    noise: float | None = None

    @property
    def verdict(self) -> str:
        if self.figure is None:
            return "not measured"
        highest = math.inf if self.at_most is None else self.at_most
        lowest = -math.inf if self.at_least is None else self.at_least
        verdict = "met" if lowest <= self.figure <= highest else "MISSED"
        margin = min(abs(self.figure - lowest), abs(self.figure - highest))
        return f"{verdict}, within noise" if margin < (self.noise or 0) else verdict


def print_targets(targets: list[Target]) -> None:
    width = max((len(target.name) for target in targets), default=0)
    print("\nTargets" if targets else "")
    for target in targets:
        figure = "-" if target.figure is None else f"{target.figure:.2f}"
        figure += f" ±{target.noise:.2f}" if target.noise is not None else " " * 6
        bounds = {">=": target.at_least, "<=": target.at_most}
        wanted = " ".join(f"{sign} {n:.3g}" for sign, n in bounds.items() if n is not None)
        print(f"{target.name:{width}} {figure:>14}  {wanted:18} {target.verdict}")
