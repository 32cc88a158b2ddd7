"""From source text to a callable address, by way of what this process and the disk cache already hold."""

import hashlib
import os
import threading
from collections.abc import Sequence

from gradkiln import _debug
from gradkiln._version import VERSION
from gradkiln.backends import cache
from gradkiln.backends.cpu.render import ENTRY
from gradkiln.backends.cpu.target import Target

_addresses: dict[str, int] = {}
_lock = threading.Lock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


def load(sources: Sequence[str], target: Target) -> list[int]:
    from gradkiln.backends.cpu import llvm  # loading LLVM takes longer than importing all of gradkiln

    context = f"{VERSION} {llvm.VERSION} {target.triple} {target.cpu} {target.features}\n"
    symbols = {text: "k" + hashlib.sha256((context + text).encode()).hexdigest()[:40] for text in set(sources)}
    with _lock:
        objects = {}
        for text, symbol in symbols.items():
            if symbol in _addresses:
                continue
            source = text.replace(f"{ENTRY}(", f"@{symbol}(")
            _debug.show("source", source.__str__)
            _debug.show("assembly", lambda source=source: llvm.assembly(source, target))  # type: ignore[misc]
            code = cache.read(symbol)
            if code is None:
                code = llvm.object_code(source, target)
                cache.write(symbol, code)
            objects[symbol] = code
        if objects:
            _addresses.update(llvm.link(objects))
    return [_addresses[symbols[text]] for text in sources]
