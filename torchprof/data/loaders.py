"""The ranges around a DataLoader. Their names carry its options, so that two loaders have rows of
their own, and the options go wherever the rows do."""

import re
from typing import NamedTuple

_NAME = re.compile(
    r"DataLoader#(start|first|next) (.*), num_workers=(\d{1,9}), "
    r"persistent_workers=(True|False), pin_memory=(True|False)"
)


class LoaderRange(NamedTuple):
    part: str  # of an epoch: start, first or next
    dataset: str
    num_workers: int
    persistent_workers: bool
    pin_memory: bool

    def __str__(self) -> str:
        return (
            f"DataLoader#{self.part} {self.dataset}, num_workers={self.num_workers}, "
            f"persistent_workers={self.persistent_workers}, pin_memory={self.pin_memory}"
        )


def read_loader_range(name: str) -> LoaderRange | None:
    if not (match := _NAME.fullmatch(name)):
        return None
    part, dataset, workers, persistent, pinned = match.groups()
    return LoaderRange(part, dataset, int(workers), persistent == "True", pinned == "True")
