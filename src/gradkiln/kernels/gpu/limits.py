"""What a schedule knows about a GPU."""

from dataclasses import dataclass

from gradkiln.loops.builder import WIDEST_ACCESS

# More threads to a work group gain nothing on any GPU.
_USUAL_THREADS = 256
# Of float32, which is what most arrays hold.
WIDEST_VECTOR = WIDEST_ACCESS // 4


@dataclass(frozen=True)
class Limits:
    # Multiprocessors or compute units.
    units: int
    # Of one work group.
    most_threads: int
    local_bytes: int
    most_arguments: int

    @property
    def threads(self) -> int:
        """Of a work group that has work enough: a power of two, with room to exchange a vector of float64 each."""
        return power_below(min(self.most_threads, _USUAL_THREADS, self.local_bytes // (8 * WIDEST_VECTOR)))

    @property
    def filling(self) -> int:
        """So many threads keep the whole device busy while they wait for memory."""
        return self.units * 4 * _USUAL_THREADS


def power_below(number: int) -> int:
    """The largest power of two that is no larger, or 1."""
    return 1 << max(number.bit_length() - 1, 0)


def power_above(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def vector_width(run: int) -> int:
    """The lanes of vectors that tile a contiguous run of this many elements."""
    return WIDEST_VECTOR if run % WIDEST_VECTOR == 0 else 1
