"""Locks that last as long as the process."""

import os
import threading


class ForkSafe:
    """A forked child gets a new `lock`, since the thread that held the old one does not exist there."""

    def __init__(self) -> None:
        self._renew()
        os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self.lock = threading.RLock()
