"""Every call into LLVM: compiling text to object code, and linking that into the process.

It imports nothing of gradkiln's, so that `helpers.py` can run it as a script.
"""

from __future__ import annotations

import itertools
import marshal
import os
import sys
from collections import namedtuple
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite.binding import ffi

if TYPE_CHECKING:
    from gradkiln.backends.cpu.target import Target

VERSION = llvmlite.__version__

_LIBRARIES_PER_JIT = 32
_library_numbers = itertools.count()

# A child that is forked while another thread is inside LLVM would find its lock taken for ever.
_lock = ffi.lib._lock._lock
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    family = llvm.Target.from_triple(target.triple)
    return family.create_target_machine(target.cpu, target.features, opt=2, reloc="pic", codemodel="small")


@contextmanager
def _optimised(source: str, target: Target) -> Iterator[Any]:
    # A context keeps every constant that it has seen, so the global one would grow with each new shape.
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        _optimise(module, _machine(target), target)
        yield module


def _optimise(module: Any, machine: Any, target: Target) -> None:
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    # Kernels come vectorised and unrolled; higher levels only take longer.
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_interleaving = tuning.loop_vectorization = tuning.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, tuning)
    passes = builder.getModulePassManager()
    passes.run(module, builder)
    # llvmlite's own close() leaks a pass manager. The misspelling is theirs.
    ffi.lib.LLVMPY_DisposeNewModulePassManger(passes)
    passes.detach()


def object_code(source: str, target: Target) -> bytes:
    with _optimised(source, target) as module:
        return _machine(target).emit_object(module)


def assembly(source: str, target: Target) -> str:
    with _optimised(source, target) as module:
        return _machine(target).emit_assembly(module)


@lru_cache(maxsize=1)
def _jit(generation: int) -> Any:
    """Each keeps a few kilobytes of every library that it has held. It goes with the last of its libraries."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The other linker maps an object's code and constants apart, and aborts if they land 2 GB from each other.
    return llvm.create_lljit_compiler(use_jit_link=True)


def link(objects: Mapping[str, bytes]) -> Any:
    """Load objects, each keyed by a symbol that it defines. The library gives their addresses, and owns their code."""
    builder = llvm.JITLibraryBuilder().add_current_process()
    for symbol, code in objects.items():
        builder.add_object_img(code).export_symbol(symbol)
    number = next(_library_numbers)
    return builder.link(_jit(number // _LIBRARIES_PER_JIT), f"gradkiln{number}")


def _serve() -> None:
    """Answers each source on standard input with its object code."""
    target: Any = namedtuple("Target", "triple cpu features")(*marshal.load(sys.stdin.buffer))
    while True:
        marshal.dump(object_code(marshal.load(sys.stdin.buffer), target), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
