"""Errors, and the place in the user's program that they point to."""

import os
import sys
from contextvars import ContextVar
from types import FrameType

_PACKAGE = os.path.dirname(__file__) + os.sep
_COMMAND_LINE = os.path.join(_PACKAGE, "cli", "main.py")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)

current_layer: ContextVar[str] = ContextVar("layer", default="")


def user_frame() -> tuple[FrameType | None, int]:
    """Return the innermost frame of the user's own code, and its distance in frames from the caller."""
    frame: FrameType | None = sys._getframe(1)
    depth = 0
    while frame is not None:
        filename = frame.f_code.co_filename
        if filename == "<string>":  # A dataclass's generated methods belong to the module of the class.
            filename = frame.f_globals.get("__file__") or filename
        if filename == _COMMAND_LINE:
            return None, depth  # Under the `gradkiln` command, the outer frames hold no user code.
        in_torch = str(frame.f_globals.get("__name__")).partition(".")[0] == "torch"
        if not (in_torch or filename.startswith(_PACKAGE)) and os.path.dirname(filename) != _STANDARD_LIBRARY:
            break
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def user_place() -> str:
    """Return the place in the user's program, such as `at model.py:41, in layer "stem"`."""
    frame, _ = user_frame()
    parts = [f"at {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"] if frame else []
    if layer := current_layer.get():
        parts.append(f'in layer "{layer}"')
    return ", ".join(parts)


class Error(Exception):
    """Base of every error that gradkiln raises."""

    def __init__(self, message: str, place: str | None = None) -> None:
        super().__init__(message)
        self._place = user_place() if place is None else place

    def __str__(self) -> str:
        headline, *details = self.args[0].split("\n")
        return "\n".join([headline, *([f"  {self._place}"] if self._place else []), *details])


class ArgumentError(Error, ValueError):
    """An argument has an invalid value."""


class ShapeError(Error, ValueError):
    """Shapes do not fit together."""


class DTypeError(Error, TypeError):
    """A value has the wrong type or element type."""


class RangeError(Error, IndexError):
    """An index, label or axis is out of range."""


class DivisionError(Error, ZeroDivisionError):
    """An integer is divided by zero."""


class UsageError(Error, RuntimeError):
    """The call cannot work here or now, such as branching on a traced tensor."""


class SplitError(UsageError):
    """The shards of a batch would not give the results of the whole batch."""


class SharingError(Error, BufferError):
    """Memory cannot be shared with another library without a copy."""


class MissingNameError(Error, AttributeError):
    """An attribute does not exist. If PyTorch has it, the message says what to use instead."""


class MissingImportError(Error, ImportError):
    """An import asks for one of PyTorch's names that gradkiln does not have."""


class DivergenceError(Error, FloatingPointError):
    """A loss or a weight has become NaN or infinite."""


class FileError(Error, ValueError):
    """A file cannot be read or written."""


class OutOfMemoryError(Error, MemoryError):
    """A plan needs more memory than there is."""


class DeviceError(Error, RuntimeError):
    """A device or its driver is missing, or has failed."""


class MissingPackageError(Error, ImportError):
    """An optional package is not installed."""

    def __init__(self, purpose: str, package: str, *, extra: str, install: str = "") -> None:
        """`install` gives the arguments of `pip install`, where they are more than the package's name."""
        super().__init__(
            f"{purpose} needs the package {package}.\n"
            f'Install it with `pip install {install or package}`, or install gradkiln with its extra "{extra}".'
        )
