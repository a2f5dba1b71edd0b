#!/usr/bin/env python3
"""Races everyarch's CPU backend against llama.cpp, OpenVINO GenAI and CTranslate2, and prints Markdown.

The first run sets the peers up from the registries, which needs cmake and a C++ compiler. ik_llama.cpp is in
no registry, so it races only if you give it. The limit of generation is a plain read of the bytes that a token
needs, which leaves out the experts that it does not choose. With --gguf, every engine runs the same file.
Linux only.
"""

import argparse
import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from peers.contenders import (
    CONCURRENT,
    GENERATION,
    PROMPT,
    Contender,
    Everyarch,
    LlamaBench,
    LlamaCpp,
    PythonPeer,
    Work,
)
from peers.install import CONVERTERS_NEED, CTRANSLATE2, LLAMA_CPP, OPENVINO, Peers, run
from serving import BINARY, serve

WORKS = {"generation": GENERATION, "prompt": PROMPT, "concurrent": CONCURRENT}
PEERS = {"llama.cpp": LLAMA_CPP, "openvino": OPENVINO, "ctranslate2": CTRANSLATE2}
FLAGS = {16: [], 8: ["--quantization", "int8"], 4: ["--quantization", "int4"]}
# Generation is short, and bound by a bandwidth that changes within seconds, so it has more turns in a round.
TURNS = [GENERATION, PROMPT, GENERATION, CONCURRENT, GENERATION]
TIMES_THE_PEER = 1.5
# The share of its limit at which a work meets the target whatever the peers do.
OF_THE_LIMIT = {GENERATION: 0.85, PROMPT: 0.80}


@dataclass
class Width:
    """What each round found at one width of weights."""

    name: str
    # What everyarch serves.
    model: str
    flags: list[str]
    peers: list[str]
    rates: dict[tuple[Work, str], list[float]] = field(default_factory=lambda: defaultdict(list))
    kernels: list[Any] = field(default_factory=list)
    # Bytes a second of a plain read, just before and just after each of our turns at generation.
    reads: list[float] = field(default_factory=list)
    starts: list[float] = field(default_factory=list)
    idle: list[float] = field(default_factory=list)
    # Bytes resident, and bytes allowed.
    memory: list[tuple[float, float]] = field(default_factory=list)

    def per_token(self, step: str, amount: str) -> float:
        total = next(each["total"] for each in self.kernels[0]["steps"] if each["kind"] == step)
        return float(total[amount] / total["rows"])

    def peaks(self, amount: str) -> list[float]:
        """Empty where the processor has no such peak."""
        return [peak for report in self.kernels if (peak := report["peaks"][f"{amount}_per_second"])]


def peers_at(args: argparse.Namespace, peers: Peers, weights: int | str, stack: ExitStack) -> list[Contender]:
    # OpenVINO reads no bf16 file. llama.cpp is faster with one only where the processor multiplies bf16.
    gguf = weights if isinstance(weights, str) else {16: "f16", 8: "Q8_0", 4: "Q4_0"}[weights]
    native = "bf16" if weights == 16 and "avx512_bf16" in Path("/proc/cpuinfo").read_text() else gguf
    found: list[Contender] = []
    if "llama.cpp" in args.peers:
        found.append(LlamaCpp(peers, native, args.threads))
    if args.ik_llama_bench:
        # It is fastest when it repacks the weights as they load.
        options = ["-m", peers.gguf(native), "-t", args.threads, "-rtr", 1]
        found.append(LlamaBench(f"ik_llama.cpp {native}", args.ik_llama_bench, options))
    if "openvino" in args.peers:
        found.append(PythonPeer(f"OpenVINO {gguf}", peers, peers.gguf(gguf), args.threads, stack))
    if "ctranslate2" in args.peers and weights == 8:
        found.append(PythonPeer("CTranslate2 int8", peers, peers.ctranslate2(), args.threads, stack))
    return found


def chosen_works(args: argparse.Namespace) -> list[Work]:
    return [work for name, work in WORKS.items() if name in args.works]


def race(args: argparse.Namespace, peers: Peers, weights: int | str) -> Width:
    """`weights` is a number of bits, or GGUF's type or file."""
    with ExitStack() as stack:
        contenders = peers_at(args, peers, weights, stack)
        names = [contender.name for contender in contenders]
        if isinstance(weights, str):
            width = Width(Path(weights).name, str(peers.gguf(weights)), [], names)
        else:
            width = Width(f"{weights} bits", args.model, FLAGS[weights], names)
        for _ in range(args.rounds):
            add_round(args, width, contenders, peers.reader)
    return width


def add_round(args: argparse.Namespace, width: Width, peers: list[Contender], reader: Path) -> None:
    flags = ["--device", "cpu", *width.flags]
    sizes = ["--batch-sizes", 1, "--kv-len", GENERATION.output_len // 2, "--prompt-lens", PROMPT.prompt_len]
    kernels = run(args.everyarch, "bench", "kernels", width.model, *flags, *sizes, "--num-iters", 1, "--json")
    width.kernels.append(json.loads(kernels))
    start = time.perf_counter()
    with serve(args.everyarch, width.model, flags) as server:
        server.ask("/v1/completions", {"prompt": "Hi", "max_tokens": 1})
        width.starts.append(time.perf_counter() - start)
        ours = Everyarch(args.everyarch, width.model, server)
        read = [reader, int(width.per_token("decode", "bytes")), args.threads]
        # A shared machine's speed drifts within seconds, so the engines take turns at each kind of work.
        for work in (work for work in TURNS if work in chosen_works(args)):
            for contender in [ours, *peers]:
                rate: float | None
                if contender is ours and work == GENERATION:
                    before, rate, after = float(run(*read)), ours.rate(work), float(run(*read))
                    width.reads.append((before + after) / 2)
                elif (rate := contender.rate(work)) is None:
                    continue
                print(f"{work.name}, {contender.name}: {rate:.1f} tokens a second", file=sys.stderr)
                width.rates[work, contender.name].append(rate)
        width.idle.append(ours.idle_share(1))
        width.memory.append((ours.resident_bytes(), 1.15 * ours.weights_and_kv_bytes() + 100e6))


def spread(values: list[float], digits: int) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def limits(work: Work, width: Width) -> list[float]:
    """Each turn's tokens a second at the plain read's rate, or at its round's arithmetic peak, if known."""
    if work == GENERATION:
        return [read / width.per_token("decode", "bytes") for read in width.reads]
    if work == PROMPT:
        return [peak / width.per_token("prefill", "operations") for peak in width.peaks("operations")]
    return []


def print_table(heads: list[str], rows: Iterable[list[object]]) -> None:
    print("\n|", *(f"{head} |" for head in heads))
    print("|---" * len(heads) + "|")
    for row in rows:
        print("|", *(f"{cell} |" for cell in row))


def speed_row(work: Work, width: Width) -> list[object]:
    ours = width.rates[work, "everyarch"]
    against = {
        name: [own / other for own, other in zip(ours, width.rates[work, name], strict=True)]
        for name in width.peers
        if width.rates[work, name]
    }
    met, of_limit, beside = False, "", ["", ""]
    if against:
        peer = min(against, key=lambda name: median(against[name]))
        met = median(against[peer]) >= TIMES_THE_PEER
        beside = [f"{spread(width.rates[work, peer], 0)}, {peer}", spread(against[peer], 2)]
    if most := limits(work, width):
        shares = [100 * own / limit for own, limit in zip(ours, most, strict=True)]
        met, of_limit = met or median(shares) >= 100 * OF_THE_LIMIT[work], spread(shares, 0)
    verdict = "met" if met else "missed" if against or most else ""
    return [work.name, width.name, spread(ours, 0), *beside, of_limit, verdict]


def peer_row(name: str, works: list[Work], width: Width) -> list[object]:
    return [name, *(f"{median(rates):.0f}" if (rates := width.rates[work, name]) else "" for work in works)]


def cost_row(width: Width) -> list[object]:
    resident, allowed = max(width.memory, key=lambda pair: pair[0] / pair[1])
    memory = f"{resident / 1e6:.0f}, of {allowed / 1e6:.0f} allowed"
    return [width.name, spread(width.starts, 2), f"{max(width.idle):.2%}", memory]


def machine_row(width: Width) -> list[object]:
    rates = [width.reads, width.peaks("bytes"), width.peaks("operations")]
    return [width.name, *(spread([rate / 1e9 for rate in each], 0) if each else "" for each in rates)]


def clocks() -> tuple[float, float]:
    """Seconds of all cores together: in all, and those that other programs or a hypervisor took."""
    ticks = Path("/proc/stat").read_text().split()[1:9]
    seconds = [int(word) / os.sysconf("SC_CLK_TCK") for word in ticks]
    idle, ours = sum(seconds[3:5]), sum(os.times()[:4])
    return sum(seconds), sum(seconds) - idle - ours


def print_report(args: argparse.Namespace, widths: list[Width], lost: float) -> None:
    first, works = widths[0].kernels[0], chosen_works(args)
    device = f"{first['device']['name']} ({first['device']['detail']})"
    model = widths[0].name if Path(widths[0].name).suffix == ".gguf" else args.model
    print(f"{model} on {device}, everyarch {first['everyarch']}.")
    peers = [PEERS[name] for name in args.peers] + ["ik_llama.cpp"] * bool(args.ik_llama_bench)
    print(f"Peers: {', '.join(peers) or 'none'}.")
    print(f"Medians of the turns in {args.rounds} rounds, with their range. Each turn gives a ratio.")
    print(f"Other programs and any hypervisor took {max(lost, 0):.0%} of the cores' time.")
    print_table(
        ["tokens a second", "weights", "everyarch", "fastest peer", "ratio", "% of the limit", "target"],
        (speed_row(work, width) for work in works for width in widths),
    )
    print_table(
        ["peer", *(work.name for work in works)],
        (peer_row(name, works, width) for width in widths for name in width.peers),
    )
    print_table(
        ["weights", "start to first answer, s", "idle, of a core", "resident, MB"], map(cost_row, widths)
    )
    print_table(["weights", "plain read, GB/s", "peak, GB/s", "peak, GFLOP/s"], map(machine_row, widths))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a hub name or a folder")
    add("--threads", type=positive, default=2, help="threads for each engine")
    add("--rounds", type=positive, default=5, help="rounds, in each of which every engine does every work")
    add("--bits", type=int, nargs="+", choices=FLAGS, help="widths of weights; without this or --gguf, all")
    add("--gguf", nargs="+", default=[], metavar="TYPE", help="types such as Q4_K_M, or GGUF files")
    add("--works", nargs="+", choices=WORKS, default=list(WORKS), help="kinds of work")
    add(
        "--peers",
        nargs="*",
        choices=PEERS,
        default=list(PEERS),
        help="those to set up, which must know the model",
    )
    add("--ik-llama-bench", type=Path, help="the llama-bench of an ik_llama.cpp build, to race it too")
    add("--everyarch", type=Path, default=BINARY, help="the binary")
    add("--cache", type=Path, default=caches / "everyarch-peers", help="where the peers and their files go")
    add(
        "--python", type=Path, help=f"a Python that has {', '.join(CONVERTERS_NEED)}, to save installing them"
    )
    add(
        "--llama-server",
        action="store_true",
        help="only build llama-server, and print it with the model's GGUF",
    )
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    args.cache.mkdir(parents=True, exist_ok=True)
    peers = Peers(args.cache.resolve(), args.model, args.python)
    if args.llama_server:
        print(peers.llama("llama-server"), peers.gguf("f16"), sep="\n")
        return
    if not args.everyarch.is_file():
        sys.exit(f"error: no {args.everyarch}\n  help: run `cargo build --release`")
    if args.ik_llama_bench and not args.ik_llama_bench.is_file():
        sys.exit(f"error: no file {args.ik_llama_bench}\n  help: give the path of ik_llama.cpp's llama-bench")
    os.environ["EVERYARCH_CPU_THREADS"] = str(args.threads)
    before = clocks()
    widths = [race(args, peers, weights) for weights in [*(args.bits or []), *args.gguf] or FLAGS]
    total, lost = (now - then for now, then in zip(clocks(), before, strict=True))
    print_report(args, widths, lost / total)


if __name__ == "__main__":
    main()
