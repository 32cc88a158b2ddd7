"""The processes of an MPI communicator: how they agree, fail together, and sum arrays."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from gradkiln import _errors
from gradkiln._dtypes import Array, highest, lowest
from gradkiln._errors import DTypeError, Error, MissingPackageError, UsageError
from gradkiln.runtime import queues
from gradkiln.runtime.storage import Storage, view_of

T = TypeVar("T")

BUCKET_BYTES = 4 << 20
_FINE, _FAILED, _LEFT = range(3)
# What the launchers of MPICH, Intel MPI, Slurm and Open MPI set.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")


def _mpi() -> ModuleType:
    try:
        from mpi4py import MPI
    except ImportError:
        raise MissingPackageError("Training on several processes", "mpi4py", extra="mpi") from None
    except RuntimeError as error:
        raise UsageError(
            f"mpi4py found no MPI library: {error}\nInstall one, for example with `pip install mpich`."
        ) from None
    return MPI


def _launched_processes() -> int:
    return next((int(text) for name in _SIZE_VARIABLES if (text := os.environ.get(name, "")).isdecimal()), 1)


def launched() -> Any:
    """The world's communicator, if a launcher such as mpiexec has started several processes."""
    if (size := _launched_processes()) == 1:
        return None
    world = _mpi().COMM_WORLD
    if world.size != size:
        raise UsageError(
            f"{size} processes were started, but mpi4py sees {world.size}. Use the mpiexec of mpi4py's MPI library."
        )
    return world


def is_shared(error: BaseException) -> bool:
    """Whether every rank has raised it."""
    return getattr(error, "_on_all_ranks", False)


def _shared(error: BaseException) -> BaseException:
    vars(error)["_on_all_ranks"] = True
    return error


@dataclass
class Vote:
    """What this rank gives, and afterwards what each has given."""

    own: int = 0
    of_all: Sequence[int] = ()


class Channel:
    """A communicator of our own. All work on it starts with a vote, so that no rank waits for one that has failed."""

    def __init__(self, comm: Any) -> None:
        self.comm, self._closed = comm.Dup(), ""

    def _post(self, status: int, topic: str, value: int) -> tuple[Any, Array, Array]:
        own = np.array([status, zlib.crc32(topic.encode()), value], np.int64)
        votes = np.empty((self.comm.size, own.size), np.int64)
        return self.comm.Iallgather(own, votes), votes, own

    def _vote(self, topic: str, value: int, error: BaseException | None) -> list[int]:
        if not self._closed:
            request, votes, _ = self._post(_FINE if error is None else _FAILED, topic, value)
            request.Wait()
            statuses, topics, values = votes.T.tolist()
            if _LEFT in statuses:
                self._closed = f"rank {statuses.index(_LEFT)} has ended, but this rank still wants to {topic}."
        if self._closed:
            raise error or UsageError(f"{self._closed}\nEvery rank must make the same calls, in the same order.")
        if _FAILED in statuses:
            rank = statuses.index(_FAILED)
            kind, message = self.comm.allgather(error and (type(error).__name__, str(error)))[rank]
            raise _shared(error or _error_of_other(rank, kind, message))
        if odd := [rank for rank, other in enumerate(topics) if other != topics[self.comm.rank]]:
            message = f"this rank wants to {topic}, but rank {odd[0]} is in another call."
            raise _shared(UsageError(f"{message}\nEvery rank must make the same calls, in the same order."))
        return values

    @contextlib.contextmanager
    def together(self, topic: str) -> Iterator[Vote]:
        """If the block raises on any rank, it raises on all."""
        vote = Vote()
        try:
            yield vote
        except Exception as error:
            if is_shared(error):
                raise
            self._vote(topic, 0, error)
        vote.of_all = self._vote(topic, vote.own, None)

    def leave(self) -> tuple[Any, ...] | None:
        return None if self._closed else self._post(_LEFT, "", 0)


def _error_of_other(rank: int, kind: str, message: str) -> Error:
    """Of the same class where that is ours, so that one `except` serves every rank."""
    own = getattr(_errors, kind, None)
    if isinstance(own, type) and issubclass(own, Error) and own is not MissingPackageError:
        return own(f"on rank {rank}: {message}", "")
    return UsageError(f"on rank {rank}: {kind}: {message}", "")


class Ranks:
    """Callers use the channel `calls`, and runs use `runs`, since submitted ones go on beside later calls."""

    def __init__(self, comm: Any) -> None:
        mpi = _mpi()
        self.given, self.rank, self.size = comm, int(comm.rank), int(comm.size)
        self.calls, self.runs = Channel(comm), Channel(comm)
        self._operations = {"sum": mpi.SUM, "max": mpi.MAX, "min": mpi.MIN}
        self._buffers: dict[tuple[str, np.dtype[Any]], Array] = {}
        machine = comm.Split_type(mpi.COMM_TYPE_SHARED)
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        # The ranks, this one among them, that compete for its cores.
        self.neighbours = sum(not cores.isdisjoint(others) for others in machine.allgather(cores))
        self.place_on_machine = int(machine.rank)
        machine.Free()

    def require_threads(self) -> None:
        if _mpi().Query_thread() < _mpi().THREAD_MULTIPLE:
            raise UsageError("submit needs MPI to be started with MPI_THREAD_MULTIPLE, as mpi4py does by default.")

    def from_first(self, topic: str, make: Callable[[], T]) -> T:
        """What `make` gives on the first rank, which alone calls it."""
        from mpi4py.util import pkl5  # which can send more than 2 GB

        with self.calls.together(topic):
            value = make() if self.rank == 0 else None
        return pkl5.Intracomm(self.calls.comm).bcast(value)

    def all_reduce(self, kinds: Sequence[str], sources: Sequence[Storage] | None, targets: Sequence[Storage]) -> None:
        """Combine arrays over the ranks. Without `sources`, this rank has nothing to add."""
        groups = defaultdict(list)
        for number, (kind, target) in enumerate(zip(kinds, targets, strict=True)):
            groups[kind, target.dtype].append(number)
        requests, places = [], {}
        for (kind, dtype), numbers in groups.items():
            size = sum(targets[number].nbytes for number in numbers) // dtype.itemsize
            if len(self._buffers.get((kind, dtype), ())) <= size:
                self._buffers[kind, dtype] = np.empty(size + 1, dtype)
            flat, bucket = self._buffers[kind, dtype], BUCKET_BYTES // dtype.itemsize
            neutral, filled, sent = {"sum": 0, "max": lowest(dtype), "min": highest(dtype)}[kind], 0, 0
            for number in numbers:
                like = targets[number]
                place = places[number] = view_of(flat, filled * dtype.itemsize, like.shape, dtype, like.order)
                place[...] = neutral if sources is None else sources[number].array
                filled += place.size
                # Small arrays share a bucket and large ones fill several. Each leaves as soon as it is full.
                while filled - sent >= bucket or sent < filled == size:
                    piece = flat[sent : min(sent + bucket, filled)]
                    requests.append(self.runs.comm.Iallreduce(_mpi().IN_PLACE, piece, self._operations[kind]))
                    sent += piece.size
        _mpi().Request.Waitall(requests)
        for number, place in places.items():
            targets[number].write(place)


_known: list[Ranks] = []


def ranks_of(comm: Any) -> Ranks | None:
    """None for a single process."""
    if comm is None:
        return None
    if not isinstance(comm, _mpi().Intracomm) or not comm:
        found = "a null communicator" if isinstance(comm, _mpi().Comm) and not comm else f"a {type(comm).__name__}"
        raise DTypeError(f"comm must be an mpi4py communicator, such as MPI.COMM_WORLD, but is {found}.")
    if comm.size == 1:
        return None
    found_ranks = next((ranks for ranks in _known if ranks.given == comm), None)
    if found_ranks is None:
        if not _known:
            _abort_on_exception()
            _vote_at_exit()
        _known.append(found_ranks := Ranks(comm))
    return found_ranks


@cache
def _abort_on_exception() -> None:
    """A process that ends waits for the others in MPI_Finalize, while they might wait for it in a step."""
    report, process = sys.excepthook, os.getpid()

    def abort(*error: Any) -> None:
        report(*error)
        mpi = sys.modules.get("mpi4py.MPI")
        if os.getpid() == process and mpi and mpi.Is_initialized() and not mpi.Is_finalized():
            sys.stdout.flush()
            sys.stderr.flush()
            time.sleep(0.2)  # the launcher drops what it has not yet passed on
            mpi.COMM_WORLD.Abort(1)

    sys.excepthook = abort


def _vote_at_exit() -> None:
    mpi, process = _mpi(), os.getpid()

    @atexit.register
    def leave() -> None:
        if os.getpid() == process and not mpi.Is_finalized():
            queues.finish()
            posted = [ranks.calls.leave() for ranks in _known]
            mpi.Request.Waitall([each[0] for each in posted if each])


# A rank can fail before it has made a trainer, as when its data is missing.
if _launched_processes() > 1:
    _abort_on_exception()
