"""Holding back Ctrl-C and a request to terminate, until the run can stop without losing anything."""

import signal
import threading
from typing import Any, Self


class StopRequest:
    """In its `with` block the first such signal only sets `made`. A second one acts at once."""

    def __init__(self) -> None:
        self.made: int | None = None
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            usual = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
            # A program that has handlers of its own keeps them.
            self._handlers = {n: signal.signal(n, self._note) for n in usual if signal.getsignal(n) is usual[n]}
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        self._restore()
        if self.made is not None and kind is None:
            signal.raise_signal(self.made)

    def _note(self, number: int, frame: object) -> None:
        self.made = number
        self._restore()

    def _restore(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())
