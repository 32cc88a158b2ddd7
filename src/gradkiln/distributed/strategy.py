"""The data-parallel device strategy, and the one place that chooses between it and a single device."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from gradkiln._errors import UsageError
from gradkiln.distributed.all_reduce import AllReducer
from gradkiln.distributed.device_group import DeviceLike, as_group, shard_sizes
from gradkiln.distributed.invocation import DataParallelCall, rounds_of
from gradkiln.distributed.ranks import Ranks, collective
from gradkiln.distributed.shard_programs import ShardCache
from gradkiln.distributed.shard_scope import ShardSizes
from gradkiln.distributed.shard_trace import ShardKey
from gradkiln.distributed.sharding import Batch, SplitAxes
from gradkiln.jit.cache import CompilationCounter
from gradkiln.jit.function import DRY_RUNS, CompiledFunction, ProgramCall
from gradkiln.jit.reachable import Reachable
from gradkiln.jit.strategy import DeviceStrategy
from gradkiln.jit.training_step import Objective, PendingBackward, TrainingStep
from gradkiln.runtime.arena import Arena
from gradkiln.runtime.device import Device
from gradkiln.runtime.selection.chooser import checked_policy
from gradkiln.runtime.selection.policy import Policy, PolicyLike

# A vote (see ranks.py) carries one integer, so a rank sends `rows * _MAX_DEVICES + devices`.
_MAX_DEVICES = 1 << 16


def choose_strategy(
    model: object,
    device: DeviceLike | None,
    split: SplitAxes,
    algorithms: PolicyLike | None,
    dynamic: bool | None,
    ranks: Ranks | None = None,
) -> DeviceStrategy:
    """Return the strategy for the options of `gk.compile` or a trainer. The default device is that of `model`."""
    devices = as_group(Reachable(model).device().name if device is None else device, ranks)
    policy = checked_policy(algorithms, devices[0])
    if len(devices) > 1 or ranks:
        return DataParallel(devices, ranks, split, policy, dynamic)
    return DeviceStrategy(None if device is None else devices[0], policy, dynamic)


class DataParallel(DeviceStrategy):
    """Splits each batch over devices and ranks. Each device has its own arena, and the update uses `arena`."""

    def __init__(
        self,
        devices: Sequence[Device],
        ranks: Ranks | None,
        split: SplitAxes,
        policy: Policy | None,
        dynamic: bool | None,
    ) -> None:
        super().__init__(devices[0], policy, dynamic)
        self.devices, self.ranks, self.split, self.reducer = devices, ranks, split, AllReducer(devices)
        self.shard_options = [replace(self.options, device=device, arena=Arena()) for device in devices]

    def __reduce__(self) -> tuple[Any, ...]:
        return DataParallel, (self.devices, self.ranks, self.split, self.options.policy, self.options.history.dynamic)

    def compile(self, fn: Callable[..., Any], name: str, roots: Iterable[Any], strict_policy: bool) -> CompiledFunction:
        return _DataParallelFunction(self, None, fn, name, roots, strict_policy)

    def compile_step(self, objective: Objective) -> TrainingStep:
        return _DataParallelStep(self, objective)


class _DataParallelFunction:
    """Shards a batch over devices and ranks, and finds the programs. `arguments` are those of a `TraceCache`."""

    def __init__(self, strategy: DataParallel, objective: Objective | None, *arguments: Any) -> None:
        self._strategy, self._objective = strategy, objective
        self._caches = [
            ShardCache(number, strategy.reducer, objective, strategy.ranks is not None, options, *arguments)
            for number, options in enumerate(strategy.shard_options)
        ]

    def prepare(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DataParallelCall:
        """Return the call on this rank's shards. Unless it is a dry run, every rank must be in the same `method`."""
        strategy, ranks = self._strategy, self._strategy.ranks
        peers = None if method in DRY_RUNS else ranks
        if method != "plan":
            strategy.arena.owner = None  # The shards will overwrite the activations of any pending backward pass.
        with collective(peers, method) as vote:
            batch = Batch(args, kwargs, strategy.split)
            vote.own = batch.rows * _MAX_DEVICES + len(strategy.devices)
        # A dry run asks no other rank, and assumes that each has a batch like this one.
        rank, votes = ranks.rank if ranks else 0, vote.of_all or [vote.own] * (ranks.size if ranks else 1)
        of_ranks = [shard_sizes(*divmod(each, _MAX_DEVICES)) for each in votes]

        with collective(peers, method) as vote:
            calls = self._calls(method, batch, of_ranks, rank)
            if any(call.specialization.mutated for call in calls):
                raise UsageError("with several devices or ranks, an argument cannot be changed in place. Use clone().")
            first, *others = ((rounds_of(call), call.specialization.layout.axes) for call in calls)
            if any(other != first for other in others):
                raise _mismatch("shards")
            vote.own = first[0].digest
        if len(set(vote.of_all)) > 1:
            raise _mismatch("ranks")
        return DataParallelCall(calls, strategy.reducer, ranks, idle=not batch.rows and any(map(any, of_ranks)))

    def _calls(self, method: str, batch: Batch, of_ranks: list[list[int]], rank: int) -> list[ProgramCall]:
        """Return a call for each device with work. `of_ranks` has the rows of each device of each rank."""
        everyone, before = list(itertools.chain(*of_ranks)), sum(map(len, of_ranks[:rank]))
        total, count = sum(everyone), sum(map(bool, everyone))
        trained = tuple(map(id, self._objective.parameters())) if self._objective else None
        if not total:  # Every rank computes the same.
            key = ShardKey((None,) * len(batch.axes), rank, rank == 0, method == "profile", trained)
            return [self._caches[0].prepare_shard(method, batch, key, 0, ShardSizes(0, 0, len(of_ranks)), 1)]
        # An idle rank needs the results too, so it runs on zeros and contributes nothing. Batch norm needs two rows.
        own, start, calls = list(filter(None, of_ranks[rank])) or [min(total, 2)], 0, []
        for number, (cache, rows) in enumerate(zip(self._caches, own, strict=False), before):
            key = ShardKey(batch.axes, number, not any(everyone[:number]), method == "profile", trained)
            calls.append(cache.prepare_shard(method, batch, key, start, ShardSizes(rows, total, count), len(everyone)))
            if calls[-1].specialization.layout.scope is None:
                if len(calls) > 1:
                    raise _mismatch("shards")
                break
            start += rows
        return calls


class _DataParallelStep(TrainingStep):
    """All-reduces the shards' gradients, and then runs one update on the first device of each rank.

    The devices of a process all read the same parameters, so there are no replicas that could drift apart.
    """

    def __init__(self, strategy: DataParallel, objective: Objective) -> None:
        # The update is part of the step, so only the shards' programs count as compilations.
        super().__init__(objective, replace(strategy.options, counter=CompilationCounter()))
        self._shards = _DataParallelFunction(strategy, objective, objective.loss, objective.name, objective.roots)

    def prepare(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DataParallelCall:
        call = self._shards.prepare(method, args, kwargs)
        call.append_update(self._prepare_update(list(call.layout.gradients)))
        return call

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, PendingBackward]:
        call = self._shards.prepare("forward", args, kwargs)
        call.forward()
        trained, versions = list(call.layout.gradients), call.versions_for_backward
        pending = PendingBackward(trained, versions, versions(), call.backward)
        return call.commit(), pending


def _mismatch(which: str) -> UsageError:
    return UsageError(
        f"the {which} compute different things, so their results cannot be combined.\n"
        "The function, the model's mode and the frozen parameters must be the same in all, whatever their sizes."
    )
