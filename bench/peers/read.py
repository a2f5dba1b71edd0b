"""Reads an array over and over for a moment, and prints the bytes a second. It shares no code with any engine.

Arguments: the array's size in bytes, and the threads.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy

SECONDS = 0.3


def bytes_read(part: Any, end: float) -> float:
    """A pass that runs past the `end` counts only for the time before it."""
    passes, last = 0.0, time.perf_counter()
    while last < end:
        # This keeps up with a loop of vector loads in C, which `max` does not. It lets other threads run.
        part.argmax()
        now = time.perf_counter()
        passes, last = passes + min(1, (end - last) / (now - last)), now
    return float(passes * part.nbytes)


def main() -> None:
    size, threads = map(int, sys.argv[1:])
    parts = numpy.array_split(numpy.ones(size // 4, numpy.uint32), threads)
    with ThreadPoolExecutor(threads) as pool:
        end = time.perf_counter() + SECONDS
        print(sum(pool.map(bytes_read, parts, [end] * threads)) / SECONDS)


if __name__ == "__main__":
    main()
