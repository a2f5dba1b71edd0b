"""Runs `everyarch serve` on a free port for the length of a `with` block."""

import os
import re
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STOP_SECONDS = 120


class CheckError(Exception):
    """The server did something other than what was expected."""


def expect(what: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise CheckError(f"{what}: expected {expected!r}, got {actual!r}")


@contextmanager
def serving(
    program: Sequence[str], flags: Sequence[str], start_seconds: float, model: str | None = MODEL
) -> Iterator[str]:
    """Yields the server's URL. After the block, SIGTERM must end it with status 0."""
    command = [*program, "serve", *([model] if model else []), "--port", "0", *flags]
    # In a group of its own, so that a wrapper and the server under it can be ended together.
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as server:

        def kill() -> None:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)

        watchdog = threading.Timer(start_seconds, kill)
        watchdog.start()
        try:
            for line in server.stdout or ():
                print(line, end="", flush=True)
                if ready := re.match(r"ready\s+(http://\S+)", line):
                    break
            else:
                raise CheckError(f"the server exited, or was not ready within {start_seconds:.0f} s")
            watchdog.cancel()
            yield ready[1]
            server.terminate()
            expect("exit status after SIGTERM", server.wait(STOP_SECONDS), 0)
        finally:
            watchdog.cancel()
            if server.poll() is None:
                kill()
