"""The contenders of gpu.py. All those of one model share a process, and start from the same weights and batch."""

import copy
import itertools
import os
import signal
import statistics
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import torch
from ports import PORTS
from real_models import MODELS
from workloads import WORKLOADS

import gradkiln as gk

CHECKED_STEPS, ROUNDS, TURN_SECONDS, SLOWEST_KERNELS = 3, 3, 0.05, 8
# It starts a step, and returns the loss without waiting for it.
Step = Callable[[], Any]


def pytorch_device(device: gk.Device) -> str:
    """PyTorch's name for the same GPU. It is "cpu" if this build of PyTorch cannot use that."""
    if device.type == "cuda":
        return device.name if torch.cuda.is_available() else "cpu"
    for kind, module in (("cuda", torch.cuda), ("xpu", torch.xpu)):
        for number in range(module.device_count()):
            # AMD's OpenCL driver calls a card by its architecture.
            architecture = getattr(module.get_device_properties(number), "gcnArchName", "")
            if device.model.partition(":")[0] in (module.get_device_name(number), architecture.partition(":")[0]):
                return f"{kind}:{number}"
    return "mps" if device.model.startswith("Apple") and torch.backends.mps.is_available() else "cpu"


class _Classifier(torch.nn.Module):
    def __init__(self, net: torch.nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.net(x), y)


class Sides:
    """Each public method that takes no argument prepares a contender, and returns its step."""

    def __init__(self, name: str, device: gk.Device) -> None:
        self._name, self._device, self.their_device = name, device, pytorch_device(device)
        torch.manual_seed(0)
        if workload := WORKLOADS.get(name):
            self._model, self._batch = _Classifier(workload.build()), dict(zip("xy", workload.batch(), strict=True))
        else:
            self._model, self._batch = MODELS[name]()
        self._by_sgd = bool(workload) and workload.optimizer == "sgd"
        self.has_dropout = any(isinstance(x, torch.nn.Dropout) and x.p for x in self._model.modules())
        mask = partial(torch.nn.Transformer.generate_square_subsequent_mask, device=self.their_device)
        torch.nn.Transformer.generate_square_subsequent_mask = staticmethod(mask)
        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True

    def applies(self, mode: str) -> bool:
        if mode == "backend":
            return self._name in MODELS and self.their_device == self._device.name
        return mode not in ("graph", "tf32") or self.their_device.startswith("cuda")

    def _copies(self, device: str, **options: Any) -> tuple[Any, dict[str, Any], torch.optim.Optimizer]:
        model, batch = copy.deepcopy(self._model).to(device), {key: x.to(device) for key, x in self._batch.items()}
        trained = [x for x in model.parameters() if x.requires_grad]
        if self._by_sgd:
            return model, batch, torch.optim.SGD(trained, 0.01, momentum=0.9, fused=True)
        return model, batch, torch.optim.AdamW(trained, 1e-4, fused=True, **options)

    def gradkiln(self) -> Step:
        device = self._device
        if self._name in MODELS:
            model, batch, optimizer = self._copies(device.name if device.name == self.their_device else "cpu")
            trainer = gk.Trainer(model, lambda model, **batch: model(**batch), optimizer, device=device)
        else:
            batch = {key: gk.tensor(x.numpy(), device=device) for key, x in self._batch.items()}
            model = PORTS[self._name](batch["x"].shape[1:], WORKLOADS[self._name].classes)
            model.load_state_dict(self._model.net.state_dict())
            rule = partial(gk.optim.SGD, lr=0.01, momentum=0.9) if self._by_sgd else partial(gk.optim.AdamW, lr=1e-4)
            loss_fn = gk.nn.functional.cross_entropy
            trainer = gk.Trainer(
                model, lambda model, x, y: loss_fn(model(x), y), rule(model.parameters()), device=device
            )
        self.profile, self.plan = partial(trainer.profile, **batch), partial(trainer.plan, **batch)
        return partial(trainer.step, **batch)

    def eager(self) -> Step:
        return partial(_step, *self._copies(self.their_device))

    def backend(self) -> Step:
        model, *others = self._copies(self.their_device)
        return partial(_step, torch.compile(model, backend="gradkiln"), *others)

    def compile(self) -> Step:
        model, *others = self._copies(self.their_device)
        return partial(_step, torch.compile(model, mode="reduce-overhead"), *others)

    def graph(self) -> Step:
        return _captured(*self._copies(self.their_device, capturable=True))

    def tf32(self) -> Step:
        model, batch, optimizer = self._copies(self.their_device, capturable=True)
        if "x" in batch and batch["x"].ndim == 4:
            model.to(memory_format=torch.channels_last)
            batch["x"] = batch["x"].contiguous(memory_format=torch.channels_last)
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
        try:
            return _captured(model, batch, optimizer)
        finally:
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


def _step(model: Any, batch: dict[str, Any], optimizer: torch.optim.Optimizer) -> torch.Tensor:
    optimizer.zero_grad()
    loss = model(**batch)
    loss.backward()
    optimizer.step()
    return loss.detach()


def _captured(*operands: Any) -> Step:
    """Capture a whole step as a CUDA graph, after the steps that PyTorch needs to warm up."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(CHECKED_STEPS):
            _step(*operands)
        # A wait for the GPU would spoil the capture, and with it PyTorch's generator. This raises at one instead.
        torch.cuda.set_sync_debug_mode("error")
        try:
            # Libraries skip some of their checks of values while they are captured.
            with mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True):
                _step(*operands)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        with torch.cuda.graph(graph, stream=stream):
            loss = _step(*operands)

    def replay(kept_alive: Any = operands) -> torch.Tensor:
        graph.replay()
        return loss

    return replay


def _seconds(step: Step, count: int) -> float:
    """The time of a step in a loop that, like a training loop, waits for the GPU only at its end."""
    start = time.perf_counter()
    for _ in range(count - 1):
        step()
    step().item()
    return (time.perf_counter() - start) / count


def _out_of_time(*arguments: object) -> None:
    raise KeyboardInterrupt("the time for preparing has run out")  # Compilers catch other errors and go on.


@contextmanager
def _noting_errors(found: dict[str, Any], mode: str) -> Iterator[None]:
    try:
        yield
    except (Exception, KeyboardInterrupt):
        found["errors"][mode] = traceback.format_exc(-6)


def _peak_bytes(step: Step, before: int) -> int:
    torch.cuda.reset_peak_memory_stats()
    step().item()
    return torch.cuda.max_memory_allocated() - before


def serve(parent: Connection, name: str, device: str, modes: list[str], deadline: float, folder: str) -> None:
    """Prepares the contenders, and times them once the parent says that the GPU is quiet."""
    os.environ.update(GRADKILN_CACHE=f"{folder}/{name}", TORCHINDUCTOR_CACHE_DIR=f"{folder}/{name}-inductor")
    os.dup2(os.open(f"{folder}/{name}.log", os.O_WRONLY | os.O_CREAT), 2)
    torch.set_num_threads(1)
    sides, steps = Sides(name, gk.Device(device)), dict[str, Step]()
    found: dict[str, Any] = {"first": {}, "losses": {}, "errors": {}, "has_dropout": sides.has_dropout}
    on_cuda = sides.their_device.startswith("cuda")
    signal.signal(signal.SIGALRM, _out_of_time)
    for mode in filter(sides.applies, modes):
        with _noting_errors(found, mode):
            signal.alarm(max(int(deadline - time.time()), 1))
            before = torch.cuda.memory_allocated() if on_cuda else 0
            step, start = getattr(sides, mode)(), time.perf_counter()
            losses = [step().item()]
            found["first"][mode] = time.perf_counter() - start
            found["losses"][mode] = losses + [step().item() for _ in range(CHECKED_STEPS - 1)]
            if mode == "eager" and on_cuda:
                found["their_bytes"] = _peak_bytes(step, before)
            steps[mode] = step
        signal.alarm(0)
    parent.send(None)
    parent.recv()

    times = {mode: list[float]() for mode in steps}
    for _, mode in itertools.product(range(ROUNDS), steps):
        with _noting_errors(found, mode):
            times[mode].append(_seconds(steps[mode], max(int(TURN_SECONDS / _seconds(steps[mode], 2)), 3)))
    found["seconds"] = {mode: statistics.median(times[mode]) for mode in steps if mode not in found["errors"]}
    if "gradkiln" in steps:
        with _noting_errors(found, "gradkiln"):
            plan = sides.plan()
            found |= {"flops": plan.flops, "bytes": plan.memory.total, "kernels": len(plan.kernels)}
            slowest = sorted(sides.profile().kernels, key=lambda kernel: -kernel.seconds)[:SLOWEST_KERNELS]
            found["slowest"] = [f"{x.seconds * 1e6:9.0f} µs  {x.name}  {x.layer}" for x in slowest]
    parent.send(found)
