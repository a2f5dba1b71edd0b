#!/usr/bin/env python3
"""Measures what each quantised mode costs in perplexity, by scoring a text through `everyarch serve`.

The text is cut into windows that do not overlap. Every token but a window's first is scored. The KL
divergence is from the 16-bit model. The server names only the likeliest tokens, so the rest count as one, which can
only lower it.
"""

import argparse
import math
import shlex
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

from serving import BINARY, Server, serve

MODES = ["--quantization int8", "--quantization w8a8", "--quantization int4", "--kv-cache-dtype int8"]
ALTERNATIVES = 20


@dataclass
class Score:
    logprob: float
    likeliest: dict[str, float]


def cut_windows(server: Server, text: str, length: int, count: int) -> list[list[int]]:
    tokens = server.ask("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]
    if len(tokens) < length * count:
        sys.exit(
            f"error: the text has {len(tokens)} tokens, and the windows need {length * count}\n"
            "  help: use a longer text, or lower --windows or --window-len"
        )
    # Llama's first token must be its BOS. A tokenizer that has none adds nothing.
    start = server.ask("/tokenize", {"prompt": "", "add_special_tokens": True})["tokens"]
    stride = len(tokens) // count
    return [(start + tokens[i * stride :])[:length] for i in range(count)]


def score(server: Server, window: list[int]) -> list[Score]:
    body = {"prompt": window, "echo": True, "logprobs": ALTERNATIVES, "max_tokens": 0}
    body["return_tokens_as_token_ids"] = True
    logprobs = server.ask("/v1/completions", body)["choices"][0]["logprobs"]
    return list(map(Score, logprobs["token_logprobs"][1:], logprobs["top_logprobs"][1:]))


def divergence(base: Score, other: Score) -> float:
    shared = base.likeliest.keys() & other.likeliest.keys()
    p, q = ([math.exp(score.likeliest[token]) for token in shared] for score in (base, other))
    for side in (p, q):
        # Logprobs are f32, so a smaller rest is only their rounding.
        side.append(max(1 - math.fsum(side), 1e-6))
    return sum(a * math.log(a / b) for a, b in zip(p, q, strict=True) if a and b)


def perplexity(scores: list[Score]) -> float:
    return math.exp(-statistics.fmean(score.logprob for score in scores))


def table_row(name: str, scores: list[Score], baseline: list[Score]) -> str:
    losses = [base.logprob - score.logprob for base, score in zip(baseline, scores, strict=True)]
    cost = math.expm1(statistics.fmean(losses))
    error = (1 + cost) * statistics.pstdev(losses) / math.sqrt(len(losses))
    change = statistics.fmean(map(abs, losses))
    kl = statistics.fmean(map(divergence, baseline, scores))
    return f"| {name} | {perplexity(scores):.3f} | {cost:+.2%} ± {error:.2%} | {change:.3f} | {kl:.4f} |"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 file to score")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--windows", type=int, default=8, help="spread evenly over the text")
    parser.add_argument("--window-len", type=int, default=1024, help="tokens in each")
    parser.add_argument(
        "--mode",
        action="append",
        help=f"flags to compare with none, as --mode='FLAGS'; may repeat (default: {MODES})",
    )
    parser.add_argument(
        "--also",
        action="append",
        default=[],
        metavar="MODEL",
        help="a quantised copy of the model to compare too, such as a GGUF file; may repeat",
    )
    parser.add_argument("--everyarch", type=Path, default=BINARY)
    args = parser.parse_args()
    if args.windows < 1 or args.window_len < 2:
        parser.error("there must be at least one window, of at least two tokens")
    return args


def main() -> None:
    args = parse_arguments()
    if not args.everyarch.is_file():
        sys.exit(f"error: no {args.everyarch}\n  help: run `cargo build --release`")
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"error: cannot read {args.text} as UTF-8: {error}")

    with serve(args.everyarch, args.model, ["--device", args.device]) as server:
        windows = cut_windows(server, text, args.window_len, args.windows)
        baseline = [token for window in windows for token in score(server, window)]
    print(f"{args.model} on {args.text.name}: {len(baseline)} tokens scored\n")
    print("| mode | perplexity | cost ± standard error | mean change in a logprob | KL divergence |")
    print("|---|---|---|---|---|")
    print(f"| 16-bit | {perplexity(baseline):.3f} | | | |", flush=True)
    runs = [(mode, args.model, shlex.split(mode)) for mode in args.mode or MODES]
    runs += [(Path(model).name, model, []) for model in args.also]
    for name, model, flags in runs:
        with serve(args.everyarch, model, ["--device", args.device, *flags]) as server:
            scores = [token for window in windows for token in score(server, window)]
        print(table_row(f"`{name}`", scores, baseline), flush=True)


if __name__ == "__main__":
    main()
