"""Compares the logprobs that hardware_serve.py saved with those of this machine's transformers, in float32."""

from __future__ import annotations

import argparse
import importlib.util
import json
import statistics
import sys
from pathlib import Path
from typing import Any

SKIPPED = 77
# The most that the mean and the worst error may be, as in server/tests/agreement/mod.rs.
BOUNDS = {"float16": (0.01, 0.05), "bfloat16": (0.05, 0.25)}


def errors(model: Any, replies: list[dict[str, Any]]) -> dict[str, list[float]]:
    """By phase. The model is given the tokens that the server drew, so that the two cannot part ways."""
    import torch

    phases: dict[str, list[float]] = {"prefill": [], "decode": []}
    for reply in replies:
        tokens = torch.tensor(reply["prompt"] + reply["reply"])
        with torch.no_grad():
            wanted = model(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None]).flatten()
        found = (wanted[-len(reply["logprobs"]) :] - torch.tensor(reply["logprobs"])).abs().tolist()
        # The prompt's own step gives the first token of the reply.
        first_decode = len(found) - len(reply["reply"]) + 1
        phases["prefill"] += found[:first_decode]
        phases["decode"] += found[first_decode:]
    return phases


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", type=Path)
    parser.add_argument("replies", type=Path)
    args = parser.parse_args()
    for package in ("transformers", "torch"):
        if importlib.util.find_spec(package) is None:
            print(f"{sys.executable} has no {package}; set PYTHON to one that has")
            return SKIPPED
    import transformers

    figures, is_close = [], True
    for family, by_dtype in json.loads(args.replies.read_bytes()).items():
        if importlib.util.find_spec(f"transformers.models.{family}") is None:
            figures.append(f"{family} skipped, as this version lacks it")
            continue
        # On the CPU, where no product is rounded to TF32. The weights are bfloat16 on disk, so no cast loses any.
        model = transformers.AutoModelForCausalLM.from_pretrained(
            args.checkpoints / family, attn_implementation="eager"
        )
        model = model.float().eval()
        for dtype, replies in by_dtype.items():
            for phase, found in errors(model, replies).items():
                mean, worst = statistics.fmean(found), max(found)
                is_within = mean < BOUNDS[dtype][0] and worst < BOUNDS[dtype][1]
                figures.append(
                    f"{family} {dtype} {phase} {mean:.4f}/{worst:.4f}{'' if is_within else ' (TOO FAR)'}"
                )
                is_close &= is_within
    verdict = "" if is_close else "FAILED: "
    print(f"{verdict}mean/worst error against transformers {transformers.__version__}: {', '.join(figures)}")
    return int(not is_close)


if __name__ == "__main__":
    sys.exit(main())
