"""Reads an array over and over for a moment, and prints the bytes a second. It shares no code with any engine.

Arguments: the array's size in bytes, and the threads.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy

SECONDS = 0.3


def rate(part: Any) -> float:
    start, passes = time.perf_counter(), 0
    while time.perf_counter() - start < SECONDS:
        # This keeps up with a loop of vector loads in C, which `max` does not. It lets other threads run.
        part.argmax()
        passes += 1
    return float(passes * part.nbytes / (time.perf_counter() - start))


def main() -> None:
    size, threads = map(int, sys.argv[1:])
    with ThreadPoolExecutor(threads) as pool:
        print(sum(pool.map(rate, numpy.array_split(numpy.ones(size // 4, numpy.uint32), threads))))


if __name__ == "__main__":
    main()
