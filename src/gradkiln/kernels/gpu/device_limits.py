"""What kernels may know about a GPU."""

from dataclasses import dataclass

from gradkiln.loops.builder import MAX_ACCESS_BYTES
from gradkiln.sizes.dims import typical, upper_bound

_USUAL_THREADS = 256  # Larger work groups wait longer at barriers, and fewer of them fit on a compute unit.
_SATURATING_GROUPS = 4  # With this many work groups, a unit has others to run while some wait for memory.
_MAX_GROWTH = 16  # `generous` allows for a run-time size that is this many times its typical value.
MAX_LANES = MAX_ACCESS_BYTES // 4  # The widest load holds this many lanes of float32, the type of most arrays.
LOAD_UNROLL = 4  # A loop over global memory is unrolled this far, which keeps several loads in flight.
WARP = 32  # This many threads run in lockstep, and their adjacent loads coalesce into whole memory transactions.


@dataclass(frozen=True)
class GpuLimits:
    units: int  # multiprocessors or compute units
    max_threads: int  # in one work group
    local_bytes: int  # in one work group
    max_arguments: int

    @property
    def threads(self) -> int:
        """The usual work group size: a power of two, with local memory for a vector of float64 from each thread."""
        return previous_power_of_two(min(self.max_threads, _USUAL_THREADS, self.local_bytes // (8 * MAX_LANES)))

    @property
    def saturating_threads(self) -> int:
        """The number of threads that the whole device needs in order to hide memory latency."""
        return self.units * _SATURATING_GROUPS * _USUAL_THREADS


def previous_power_of_two(number: int) -> int:
    """Return the largest power of two that is at most `number`, or 1."""
    return 1 << max(number.bit_length() - 1, 0)


def next_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def generous(size: int) -> int:
    """Return the length to plan for, where a plan for too short a length costs far more than one for too long."""
    return min(typical(size) * _MAX_GROWTH, upper_bound(size))


def vector_width(run: int) -> int:
    """Return the lanes of the vectors that exactly cover `run` contiguous elements, at every run-time size."""
    return MAX_LANES if run % MAX_LANES == 0 else 1
