"""Every call into LLVM: compiling text to object code, and linking that into the process.

It imports nothing of gradkiln's, so that `parallel_compile.py` can run it as a script.
"""

from __future__ import annotations

import itertools
import marshal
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

_LIBRARIES_PER_JIT = 32  # A JIT leaks a few kilobytes for each library, so it is replaced after this many.
_library_numbers = itertools.count()

# llvmlite holds this lock during every call into LLVM.
LOCK = ffi.lib._lock._lock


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
    # Kernels come vectorised and unrolled, with their invariants hoisted, so a standard pipeline only takes longer.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_loop_deletion_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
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
    """Return the JIT of a generation. An earlier one is freed with the last of its libraries."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The default linker maps an object's code and constants separately, and aborts if they end up 2 GB apart.
    return llvm.create_lljit_compiler(use_jit_link=True)


def link(objects: Mapping[str, bytes]) -> Any:
    """Link objects, each keyed by a symbol that it defines, into a library that owns their code and gives addresses."""
    builder = llvm.JITLibraryBuilder().add_current_process()
    for symbol, code in objects.items():
        builder.add_object_img(code).export_symbol(symbol)
    number = next(_library_numbers)
    return builder.link(_jit(number // _LIBRARIES_PER_JIT), f"gradkiln{number}")


def _serve() -> None:
    """Read sources from standard input, and write the object code of each to standard output."""
    target: Any = namedtuple("Target", "triple cpu features")(*marshal.load(sys.stdin.buffer))
    while True:
        marshal.dump(object_code(marshal.load(sys.stdin.buffer), target), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
