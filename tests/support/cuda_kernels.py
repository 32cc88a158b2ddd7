"""The CUDA text of programs, for cards that need not be there, and what ptxas says of it."""

import re
from typing import NamedTuple

import torch
from oracle import OURS, THEIRS, cross_entropy

import gradkiln as gk
from benchmarks.ports import PORTS
from benchmarks.workloads import WORKLOADS
from gradkiln import nn, optim
from gradkiln.backends.gpu.c_expressions import CExpressions
from gradkiln.backends.gpu.dialects import CUDA
from gradkiln.backends.gpu.render import render
from gradkiln.kernels.gpu.device_limits import GpuLimits
from gradkiln.kernels.gpu.gemm import TiledGemm
from gradkiln.kernels.gpu.library import GpuKernelLibrary

# An A100 and an H100, by compute capability.
CARDS = {80: GpuLimits(108, 1024, 48 << 10, 512), 90: GpuLimits(132, 1024, 48 << 10, 512)}


class _Schedules(GpuKernelLibrary):
    def emit(self, k, body):
        self.kernel_op = body.fusion.anchor and body.fusion.anchor.op
        super().emit(k, body)


class Planner:
    """As much of a backend as a plan takes. `kernels` has each text, and its kernel op if it is a tiled GEMM."""

    name, unrolls_loops, code_context = "cuda", True, None

    def __init__(self, capability):
        self.library, self.identity, self.kernels = _Schedules(CARDS[capability]), f"sm_{capability}", {}
        self.device = gk.Device("cpu")
        self.device._backend = self

    def render(self, kernel):
        text, kernel_op = render(kernel, CUDA, CExpressions()), self.library.kernel_op
        self.kernels[text] = kernel_op if isinstance(kernel_op, TiledGemm) else None
        return text


def workload_kernels(name, capability, dynamic=False):
    planner, workload = Planner(capability), WORKLOADS[name]
    model = PORTS[name](workload.shape[1:], workload.classes)
    parameters = model.parameters()
    rule = optim.AdamW(parameters) if workload.optimizer == "adamw" else optim.SGD(parameters, 0.01, momentum=0.9)
    trainer = gk.Trainer(model, cross_entropy, rule, device=planner.device, dynamic=dynamic)
    trainer.plan(*(x.numpy() for x in workload.batch()))
    return planner.kernels


def record_kernels(record, capability):
    """Of its value, and of its gradients if it has any."""
    planner = Planner(capability)
    expected = record.function(THEIRS, *(torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in record.arrays))
    tensors = [nn.Parameter(gk.tensor(x)) if x.dtype.kind == "f" else gk.tensor(x) for x in record.arrays]
    if expected.requires_grad:

        def loss_fn(model, upstream):
            y = record.function(OURS, *tensors)
            return (y * upstream).sum(), y

        model = nn.ParameterList(x for x in tensors if isinstance(x, nn.Parameter))
        trainer = gk.Trainer(model, loss_fn, optim.SGD(model.parameters()), device=planner.device)
        trainer.plan(gk.tensor(expected.detach().numpy()))
    else:
        gk.compile(lambda *xs: record.function(OURS, *xs), device=planner.device).plan(*map(gk.tensor, record.arrays))
    return planner.kernels


class Usage(NamedTuple):
    registers: int
    spilled_bytes: int
    stack_bytes: int


def usage_of(kernel, compiler):
    """Functions that ptxas adds, for division and the like, have lines of their own."""
    image, log = compiler.compile(kernel)
    assert image.startswith(b"\x7fELF")
    figures = (re.findall(rf"(\d+) {what}", log) for what in ("registers", "bytes spill", "bytes stack frame"))
    return Usage(*(max(map(int, found)) for found in figures))
