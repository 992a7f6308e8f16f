"""Timing work that ends in a tensor."""

import statistics
import time
from collections.abc import Callable

from torch import Tensor


def median_seconds(work: Callable[[], Tensor], warm_up: int, samples: int) -> float:
    seconds = []
    for _ in range(warm_up + samples):
        start = time.perf_counter()
        work().cpu()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[warm_up:])
