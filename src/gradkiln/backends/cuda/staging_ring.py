"""Uploads data through pinned (page-locked) staging memory of our own.

If the driver copied from the caller's memory, it might wait for all earlier work when that memory is pageable. When
another library has pinned it, the driver would read it later, after the caller may have changed it.
"""

import ctypes

import numpy as np
from cuda.bindings import driver as cu

from gradkiln._dtypes import Array
from gradkiln.backends.cuda.driver import call
from gradkiln.backends.cuda.stream import Stream

# The host can run ahead of the device by almost this many segments of this size.
_SEGMENTS, _SEGMENT_BYTES = 8, 4 << 20
_ALIGNMENT = 256  # Each copy starts on the alignment of CUDA's own allocations.


class StagingRing:
    """A ring of segments. Before a segment is refilled, the host waits for an event that follows its copies."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        nbytes = _SEGMENTS * _SEGMENT_BYTES
        with stream.current():
            start = int(call(cu.cuMemHostAlloc, nbytes, 0))
            untimed = int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            self._events = [call(cu.cuEventCreate, untimed) for _ in range(_SEGMENTS)]
        self._segments = np.ctypeslib.as_array((ctypes.c_ubyte * nbytes).from_address(start)).reshape(_SEGMENTS, -1)
        self._number = self._used = 0

    def upload(self, target: int, source: Array) -> None:
        with self._stream.queue() as stream:
            done = 0
            while done < source.size:
                if self._used == _SEGMENT_BYTES:
                    self._advance(stream)
                piece = self._segments[self._number, self._used : self._used + source.size - done]
                self._used += -(-piece.size // _ALIGNMENT) * _ALIGNMENT
                piece[:] = source[done : done + piece.size]
                call(cu.cuMemcpyHtoDAsync, target + done, piece.ctypes.data, piece.size, stream)
                done += piece.size

    def _advance(self, stream: int) -> None:
        following = (self._number + 1) % _SEGMENTS
        call(cu.cuEventRecord, self._events[self._number], stream)
        call(cu.cuEventSynchronize, self._events[following])  # An event that was never recorded does not block.
        self._number, self._used = following, 0
