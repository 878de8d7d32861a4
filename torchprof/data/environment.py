"""What a launcher such as torchrun tells a process. The command line needs it before torch."""

import os


def launched_as() -> tuple[int, int] | None:
    """The rank and the world size."""
    rank, world_size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    return (int(rank), int(world_size)) if rank.isdecimal() and world_size.isdecimal() else None
