"""The engines in the race. Each gives its tokens a second on a kind of work."""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from serving import Server

from peers.install import Peers, run


@dataclass(frozen=True)
class Work:
    name: str
    requests: int
    prompt_len: int
    output_len: int

    @property
    def tokens(self) -> int:
        """Those that the model runs on. A request's last output is not one."""
        return self.requests * (self.prompt_len + self.output_len - 1)


GENERATION = Work("Generation, batch 1", 1, 1, 64)
PROMPT = Work("512-token prompt", 1, 512, 1)
CONCURRENT = Work("32 requests, 16 in and 32 out", 32, 16, 32)


class Contender(Protocol):
    name: str

    def rate(self, work: Work) -> float | None:
        """None for a kind of work that it cannot do."""


@dataclass
class LlamaBench:
    """The `llama-bench` of llama.cpp or of a fork, which runs one request."""

    name: str
    binary: Path
    options: list[object]

    def rate(self, work: Work) -> float | None:
        if work.requests > 1:
            return None
        prompt_len, output_len = (work.tokens, 0) if work.output_len == 1 else (0, work.tokens)
        output = run(self.binary, *self.options, "-p", prompt_len, "-n", output_len, "-r", 1, "-o", "json")
        # ik_llama.cpp logs among its results.
        if not (found := re.search(r'"avg_ts": ([\d.]+)', output)):
            sys.exit(f"{output}error: {self.binary} printed no rate\n  help: give the path of a llama-bench")
        return float(found[1])


class LlamaCpp(LlamaBench):
    def __init__(self, peers: Peers, kind: str, threads: int) -> None:
        super().__init__(
            f"llama.cpp {Path(kind).name}",
            peers.llama("llama-bench"),
            ["-m", peers.gguf(kind), "-t", threads],
        )
        self.peers = peers

    def rate(self, work: Work) -> float | None:
        if work.requests == 1:
            return super().rate(work)
        lengths = ["-npl", work.requests, "-npp", work.prompt_len, "-ntg", work.output_len - 1]
        # Each sequence's part of the cache is padded to 256 tokens.
        others = ["-c", 256 * work.requests, "--output-format", "jsonl"]
        output = run(self.peers.llama("llama-batched-bench"), *self.options, *lengths, *others)
        return float(next(json.loads(line) for line in output.splitlines() if line.startswith("{"))["speed"])


class PythonPeer:
    """Stays loaded in a process of its own, until `stack` closes its input."""

    def __init__(self, name: str, peers: Peers, model: Path, threads: int, stack: ExitStack) -> None:
        self.name = name
        worker = Path(__file__).with_name("worker.py")
        command = [str(word) for word in (peers.python, worker, name.split()[0].lower(), model, threads)]
        self.process = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        # Both peers prepare kernels for each shape as they meet it.
        for work in (PROMPT, Work("", 1, 1, 3), Work("", CONCURRENT.requests, CONCURRENT.prompt_len, 3)):
            self.rate(work)

    def rate(self, work: Work) -> float:
        assert self.process.stdin and self.process.stdout
        print(work.requests, work.prompt_len, work.output_len, file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith("seconds "):
                return work.tokens / float(line.split()[1])
        sys.exit(f"error: {self.name} exited with {self.process.wait()}")


@dataclass
class Everyarch:
    """A running server, measured over HTTP."""

    binary: Path
    model: str
    server: Server
    name: str = "everyarch"

    def rate(self, work: Work) -> float:
        with tempfile.TemporaryDirectory() as folder:
            saved = Path(folder, "result.json")
            target = ["--base-url", self.server.url, "--model", self.model, "--num-warmups", 0]
            lengths = ["--random-input-len", work.prompt_len, "--random-output-len", work.output_len]
            # A new seed gives new prompts, which the prefix cache does not hold.
            prompts = ["--num-prompts", work.requests, "--seed", random.getrandbits(31)]
            others = ["--temperature", 0, "--ignore-eos", "--save-result", "--result-filename", saved]
            run(self.binary, "bench", "serve", *target, *lengths, *prompts, *others)
            result = json.loads(saved.read_text())
        done = result["total_input_tokens"] + result["total_output_tokens"] - work.requests
        if done != work.tokens:
            sys.exit(f"error: the server ran {done} tokens of {work.tokens}")
        return work.tokens / float(result["duration"])

    def resident_bytes(self) -> int:
        return int(Path(f"/proc/{self.server.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def idle_share(self, seconds: float) -> float:
        def busy() -> float:
            tasks = Path(f"/proc/{self.server.pid}/task").glob("*/schedstat")
            return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9

        before = busy()
        time.sleep(seconds)
        return max(busy() - before, 0) / seconds

    def weights_and_kv_bytes(self) -> float:
        """The cache counts the tokens that it keeps for later prompts."""
        info = self.server.ask("/server_info")
        used = (info["load"]["kv_tokens"] + info["load"]["idle_cached_tokens"]) / info["max_total_tokens"]
        return float(info["memory"]["weight_bytes"] + used * info["memory"]["kv_bytes"])
