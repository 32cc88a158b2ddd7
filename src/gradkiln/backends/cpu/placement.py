"""Places the instructions of one LLVM function: each is computed once, and outside the loops that it does not vary in.

These are value numbering and loop-invariant code motion. They cost little while the loops are still explicit, whereas
LLVM offers them only within a whole pipeline, which takes as long as generating the machine code.
"""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from gradkiln.loops.kernel import Buffer

_LOCAL_NAME = re.compile(r"%\w+")


@dataclass(slots=True)
class _Scope:
    """The body of the function, of a branch, or of a loop that runs at least once.

    An inner scope's lines are added when it closes. So while it is open, a new line here comes just before it.
    """

    # What a loop changes, such as the buffers that it stores to. It is None if the scope is not a loop.
    stored: Container[object] | None
    # For each depth, this is the depth at which an instruction goes if its innermost operand is defined there.
    homes: list[int]
    lines: list[str] = field(default_factory=list)
    # The instructions here whose results may be reused until the scope closes.
    reusable: list[str] = field(default_factory=list)


class FunctionBody:
    def __init__(self, numbers: Iterator[int]) -> None:
        self._numbers, self._scopes = numbers, [_Scope(None, [0])]
        # The lines of the innermost open scope.
        self.lines = self._scopes[0].lines
        # A name that is missing here, such as a parameter's, is defined at depth 0.
        self._depths: dict[str, int] = {}
        self._results: dict[str, str] = {}

    def open_branch(self) -> None:
        depth = len(self._scopes)
        self._open(_Scope(None, [home + (home == depth - 1) for home in self._scopes[-1].homes] + [depth]))

    def open_loop(self, counter: str, stored: Container[object]) -> None:
        depth = self._depths[counter] = len(self._scopes)
        self._open(_Scope(stored, [*self._scopes[-1].homes, depth]))

    def _open(self, scope: _Scope) -> None:
        self._scopes.append(scope)
        self.lines = scope.lines

    def close(self) -> list[str]:
        """End the innermost scope, and return its lines."""
        scope = self._scopes.pop()
        for instruction in scope.reusable:
            del self._results[instruction]
        self.lines = self._scopes[-1].lines
        return scope.lines

    def depth_of(self, text: str) -> int:
        """Return the depth of the innermost scope that defines a name in this text."""
        deepest = 0
        for name in _LOCAL_NAME.findall(text):
            if (depth := self._depths.get(name, 0)) > deepest:
                deepest = depth
        return deepest

    def here(self, instruction: str) -> str:
        """Add an instruction that must stay where it is, and return the name of its result."""
        return self._define(instruction, len(self._scopes) - 1)

    def pure(self, instruction: str, *, may_trap: bool = False) -> str:
        """Add an instruction whose result depends only on its operands. One that `may_trap` never leaves a branch."""
        if (name := self._results.get(instruction)) is None:
            if may_trap:
                depth = self._unconditional_home(instruction, None)
            else:
                depth = self._scopes[-1].homes[self.depth_of(instruction)]
            name = self._results[instruction] = self._define(instruction, depth)
            self._scopes[depth].reusable.append(instruction)
        return name

    def load(self, instruction: str, buffer: Buffer) -> str:
        """Add an instruction that reads `buffer`. It leaves no branch, and no loop that stores to that buffer."""
        return self._define(instruction, self._unconditional_home(instruction, buffer))

    def _unconditional_home(self, instruction: str, buffer: Buffer | None) -> int:
        depth, operands = len(self._scopes) - 1, self.depth_of(instruction)
        while depth > operands and (stored := self._scopes[depth].stored) is not None and buffer not in stored:
            depth -= 1
        return depth

    def _define(self, instruction: str, depth: int) -> str:
        name = f"%v{next(self._numbers)}"
        self._scopes[depth].lines.append(f"{name} = {instruction}")
        self._depths[name] = depth
        return name
