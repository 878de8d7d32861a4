"""What a process measured of its collectives."""

import msgspec


class Communication(msgspec.Struct, frozen=True):
    def plus(self, later: "Communication") -> "Communication":
        """With a later stretch of recording of the same process."""
        return later
