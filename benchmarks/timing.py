"""Times two sides in turn, in one process."""

import statistics
import time
from collections.abc import Callable, Sequence


def median_seconds(call: Callable[[], object], seconds: float, pause: float) -> float:
    time.sleep(pause)  # the other side's threads stop spinning
    times: list[float] = []
    while len(times) < 5 or sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def in_turn(
    sides: Sequence[Callable[[], object]], rounds: int = 5, seconds: float = 0, pause: float = 0.2
) -> list[list[float]]:
    """For each side, the median time of a call in each round."""
    times = [[median_seconds(side, seconds, pause) for side in sides] for _ in range(rounds)]
    return [list(side) for side in zip(*times, strict=True)]
