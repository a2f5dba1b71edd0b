"""Takes each of everyarch's speed targets on this machine's GPU, beside PyTorch if it is installed."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]

# Architecture, layers, hidden size, MLP, heads, KV heads and vocabulary, as published.
SHAPES = {
    "Llama-2-7B": ("Llama", 32, 4096, 11008, 32, 32, 32000),
    "Qwen3-32B": ("Qwen3", 64, 5120, 25600, 64, 8, 151936),
}
SMALL_SHAPES = {
    "Llama-2-7B": ("Llama", 1, 128, 96, 1, 1, 64),
    "Qwen3-32B": ("Qwen3", 1, 128, 96, 2, 1, 64),
}
HEAD_SIZE = 128
# As published. Three of every four layers are recurrent.
QWEN3_5 = {"head_dim": 256, "linear_num_key_heads": 16, "vocab_size": 248320, "torch_dtype": "bfloat16"}
HYBRIDS: dict[str, Json] = {
    "Qwen3.5-27B": {
        **QWEN3_5,
        "architectures": ["Qwen3_5ForCausalLM"],
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
    },
    "Qwen3.6-35B-A3B": {
        **QWEN3_5,
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "num_hidden_layers": 40,
        "hidden_size": 2048,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 32,
    },
}
HYBRID_PERIOD = 4
# What a rehearsal has instead, where a model has the field.
SMALL_HYBRID = {
    **dict.fromkeys(["hidden_size", "intermediate_size", "head_dim"], 128),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 128),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads"], 1),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 1),
    "num_hidden_layers": HYBRID_PERIOD,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "vocab_size": 64,
}
MODELS = [*SHAPES, *HYBRIDS]
# Each expert sees only a few of a batch's rows.
DENSE = [name for name in MODELS if "num_experts" not in HYBRIDS.get(name, {})]
BATCH_ROWS = 48
# Of the card, for weights.
MEMORY_SHARE = 0.8
# Enough that no layer's weights or keys are still in the L2 when their turn comes again.
KERNEL_LAYERS = 4
START_LIMIT = 120


@dataclass
class Row:
    work: str
    target: str
    ours: str
    is_met: bool | None
    theirs: str = "-"


@dataclass
class Step:
    """One step of a `bench kernels` report."""

    report: Json
    config: Json
    step: Json

    def ops(self, prefix: str) -> list[Json]:
        return [op for op in self.step["ops"] if op["name"].startswith(prefix)]

    def share(self, size: int, microseconds: float) -> float:
        return float(size / self.report["peaks"]["bytes_per_second"] / (microseconds / 1e6))


def total(ops: list[Json], field: str) -> Any:
    return sum(op[field] for op in ops)


class Machine:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.environment = dict(os.environ)
        # PyTorch's wheels bring a cuBLAS, which is then the very one that it is compared with.
        wheels = importlib.util.find_spec("nvidia")
        for folder in (wheels and wheels.submodule_search_locations) or []:
            for library in Path(folder).glob("*/lib/libcublas.so.*"):
                self.environment.setdefault("EVERYARCH_CUBLAS", str(library))

    def model(self, name: str, most_layers: int = 1000) -> tuple[list[str], Json]:
        """The arguments for a model with dummy weights, with as many of its layers as fit, and its config."""
        if name in HYBRIDS:
            return self.hybrid_model(name, most_layers)
        family, layers, hidden, inner, heads, kv_heads, vocabulary = (
            SMALL_SHAPES if self.args.small else SHAPES
        )[name]
        fitting = self.fitting_layers(hidden, vocabulary, 3 * inner + 2 * (heads + kv_heads) * HEAD_SIZE)
        config = {
            "architectures": [f"{family}ForCausalLM"],
            "num_hidden_layers": max(1, min(layers, fitting, most_layers)),
            "hidden_size": hidden,
            "intermediate_size": inner,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "head_dim": HEAD_SIZE,
            "vocab_size": vocabulary,
            "max_position_embeddings": 4096,
            "torch_dtype": "bfloat16",
        }
        return self.dummy(name, config)

    def hybrid_model(self, name: str, most_layers: int) -> tuple[list[str], Json]:
        """The same, in whole periods of layers."""
        small = SMALL_HYBRID if self.args.small else {}
        config: Json = {field: small.get(field, value) for field, value in HYBRIDS[name].items()}
        hidden = config["hidden_size"]
        inner = (
            config.get("intermediate_size") or (config["num_experts"] + 1) * config["moe_intermediate_size"]
        )
        # A recurrent layer has more weights than one of attention.
        mixer = (2 * config["linear_num_key_heads"] + 3 * config["linear_num_value_heads"]) * HEAD_SIZE
        fitting = self.fitting_layers(hidden, config["vocab_size"], 3 * inner + mixer)
        periods = min(config["num_hidden_layers"], fitting, most_layers) // HYBRID_PERIOD
        return self.dummy(name, config | {"num_hidden_layers": HYBRID_PERIOD * max(1, periods)})

    def fitting_layers(self, hidden: int, vocabulary: int, layer_rows: int) -> int:
        """`layer_rows` counts a layer's weights in rows of the hidden size."""
        return int((MEMORY_SHARE * self.args.memory - 4 * hidden * vocabulary) / (2 * hidden * layer_rows))

    def dummy(self, name: str, config: Json) -> tuple[list[str], Json]:
        folder = self.args.logs / f"{name}-{config['num_hidden_layers']}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        return [str(folder), "--load-format", "dummy", "--device", self.args.device], config

    def size(self, real: int, small: int) -> str:
        return str(small if self.args.small else real)

    def bench(self, log: str, arguments: list[str], **variables: str) -> Json:
        print(f"targets: {log}", file=sys.stderr, flush=True)
        command = [self.args.binary, "bench", *arguments, "--num-iters", self.size(5, 1), "--json"]
        output = subprocess.run(
            command, env=self.environment | variables, stdout=subprocess.PIPE, check=True
        ).stdout
        (self.args.logs / f"{log}.json").write_bytes(output)
        report: Json = json.loads(output)
        return report

    def token_microseconds(self, name: str, weights: str | None = None) -> float:
        arguments = ["latency", *self.model(name)[0], "--batch-size", "1", "--max-num-seqs", "1"]
        arguments += ["--input-len", self.size(512, 8), "--output-len", self.size(32, 2)]
        arguments += ["--max-model-len", self.size(1024, 16), "--num-iters-warmup", self.size(1, 0)]
        report = self.bench(
            f"latency-{name}-{weights or 'dense'}",
            arguments + (["--quantization", weights] if weights else []),
        )
        return float(1e3 * statistics.median(report["tpots_ms"]))

    def steps(
        self, log: str, dummy: tuple[list[str], Json], batch: str, prompts: str, **variables: str
    ) -> list[Step]:
        model, config = dummy
        arguments = [
            "kernels",
            *model,
            "--batch-sizes",
            batch,
            "--kv-len",
            self.size(512, 8),
            "--prompt-lens",
            prompts,
        ]
        report = self.bench(log, arguments, **variables)
        return [Step(report, config, step) for step in report["steps"]]

    def layer_products(self, name: str, weights: str | None) -> float:
        """Microseconds in the layers' products, in a decode step of BATCH_ROWS."""
        model, config = self.model(name, KERNEL_LAYERS)
        model += ["--quantization", weights] if weights else []
        step = self.steps(
            f"batch-{name}-{weights or 'dense'}", (model, config), self.size(BATCH_ROWS, 2), "1"
        )[0]
        # The last is the output head.
        return float(total(step.ops("Linear")[:-1], "microseconds"))

    def first_answer_seconds(self, cache: str) -> float:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = [
            self.args.binary,
            "serve",
            *self.model("Llama-2-7B")[0],
            "--host",
            "127.0.0.1",
            "--port",
            str(port),
        ]
        command += ["--max-model-len", "16", "--max-num-seqs", "1"] if self.args.small else []
        body = json.dumps({"prompt": [1, 2, 3], "max_tokens": 1}).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/completions", body, {"Content-Type": "application/json"}
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        start = time.monotonic()
        with subprocess.Popen(
            command, env=self.environment | {"EVERYARCH_CACHE_DIR": cache}, stdout=sys.stderr
        ) as server:
            try:
                while server.poll() is None and time.monotonic() - start < START_LIMIT:
                    try:
                        direct.open(request, timeout=START_LIMIT).close()
                        return time.monotonic() - start
                    except OSError:
                        time.sleep(0.02)
            finally:
                server.terminate()
        raise SystemExit("error: the server gave no answer")


# PyTorch's microseconds for some of a step's ops, if it can run them; with the flag, on FlashAttention alone.
Rival = Callable[[Step, list[Json], bool], "float | None"]


def find_rival(device: str, report: Json) -> Rival:
    if importlib.util.find_spec("torch") is None:
        return lambda *_: None
    import hardware_torch

    random = hardware_torch.operand_maker(device, report)

    def rival(step: Step, ops: list[Json], flash: bool) -> float | None:
        if random is None:
            return None
        time_op = hardware_torch.time_flash_attention if flash else hardware_torch.time_op
        times = [op["calls"] * (time_op(step.step, op, step.config, random) or 0.0) for op in ops]
        return sum(times) if all(times) else None

    return rival


def bandwidth_row(work: str, least: float, step: Step, size: int, ours: float, theirs: float | None) -> Row:
    share, source = step.share(size, ours), step.report["peaks"]["source"]
    beside = f"{step.share(size, theirs):.0%}" if theirs else "-"
    return Row(work, f"{least:.0%} of {source} bandwidth", f"{share:.0%}", share >= least, beside)


def rate_row(work: str, least: float | None, ops: list[Json], theirs: float | None) -> Row:
    def rate(microseconds: float) -> str:
        return f"{total(ops, 'operations') / microseconds / 1e6:.3g} TFLOP/s"

    ours, target = total(ops, "microseconds"), f"{least:.0%} of PyTorch" if least else "none on this card"
    if not theirs:
        return Row(work, target, rate(ours), None)
    return Row(
        work,
        target,
        f"{rate(ours)}, {theirs / ours:.0%}",
        theirs / ours >= least if least else None,
        rate(theirs),
    )


def rows(machine: Machine) -> Iterator[Row]:
    """PyTorch is loaded last, so that it holds none of the card's memory while we are timed."""
    with tempfile.TemporaryDirectory() as cache:
        starts = {when: machine.first_answer_seconds(cache) for when in ("first start", "tuned")}
    tokens = {name: machine.token_microseconds(name) for name in MODELS}
    packed = {
        (name, bits): machine.token_microseconds(name, f"int{bits}") for name in MODELS for bits in (8, 4)
    }
    decodes = {name: machine.steps(f"decode-{name}", machine.model(name), "1", "1")[0] for name in MODELS}
    prompts = f"{machine.size(2048, 40)},{machine.size(4096, 48)}"
    llama = machine.model("Llama-2-7B", KERNEL_LAYERS)
    batch, prefill, longest = machine.steps("kernels", llama, machine.size(128, 2), prompts)
    own = machine.steps("kernels-own", llama, "1", machine.size(2048, 40), EVERYARCH_CUBLAS="off")[1]
    batches = {name: [machine.layer_products(name, weights) for weights in (None, "int4")] for name in DENSE}
    hybrid = machine.model("Qwen3.5-27B", KERNEL_LAYERS)
    states, chunks = machine.steps("delta-rule", hybrid, machine.size(64, 2), machine.size(2048, 40))
    rival = find_rival(machine.args.device, batch.report)

    for name, step in decodes.items():
        work = f"batch-1 decode, {name}, {step.config['num_hidden_layers']} layers"
        # The comparison has neither experts nor the delta rule.
        theirs = None if name in HYBRIDS else rival(step, step.ops("Linear") + step.ops("Attention"), False)
        yield bandwidth_row(work, 0.85, step, step.step["total"]["bytes"], tokens[name], theirs)
        for bits, least in ((8, 1.8), (4, 3)):
            gain = tokens[name] / packed[name, bits]
            yield Row(
                f"  the same at {bits} bits", f"{least} times 16-bit", f"{gain:.2f} times", gain >= least
            )
    for name, (dense, four_bit) in batches.items():
        work, gain = f"Linear at {machine.size(BATCH_ROWS, 2)} rows and 4 bits, {name}", dense / four_bit
        yield Row(work, "2 times 16-bit", f"{gain:.2f} times", gain >= 2)

    ops = batch.ops("Attention")
    work = f"decode attention, {batch.step['sequences']} x {batch.step['kv_len']}"
    yield bandwidth_row(
        work, 0.85, batch, total(ops, "bytes"), total(ops, "microseconds"), rival(batch, ops, False)
    )

    def products(step: Step) -> list[Json]:
        return [op for op in step.ops("Linear") if op["rows"] > 1]

    theirs = rival(prefill, products(prefill), False)
    library = next((name for name in prefill.step["kernels"] if name.startswith("cuBLAS")), "cuBLAS unused")
    yield rate_row(f"prefill Linear, {library}", 0.95, products(prefill), theirs)
    least_own = {"sm_80": 0.85, "sm_89": 0.85, "sm_90": 0.9}.get(own.report["device"]["detail"].split(",")[0])
    yield rate_row("prefill Linear, our own", least_own, products(own), theirs)
    ops = longest.ops("Attention")
    yield rate_row(f"prefill attention, {longest.step['tokens']} tokens", 1.0, ops, rival(longest, ops, True))
    ops = states.ops("DeltaRule")
    work = f"decode delta rule, {states.step['sequences']} sequences"
    yield bandwidth_row(work, 0.8, states, total(ops, "bytes"), total(ops, "microseconds"), None)
    yield rate_row(f"prefill delta rule, {chunks.step['tokens']} tokens", None, chunks.ops("DeltaRule"), None)
    for when, seconds in starts.items():
        yield Row(f"start to first answer, {when}", "under 5 s", f"{seconds:.1f} s", seconds < 5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", required=True)
    parser.add_argument("--device", required=True, help="everyarch's --device, such as cuda:0")
    parser.add_argument("--memory", required=True, type=int, help="the device's, in bytes")
    parser.add_argument("--logs", required=True, type=Path, help="a folder for the models and reports")
    parser.add_argument("--small", action="store_true", help="a rehearsal, which judges nothing")
    args = parser.parse_args()

    table = list(rows(Machine(args)))
    verdicts = [None if args.small else row.is_met for row in table]
    line = "{:<44} {:<28} {:<22} {:<14} {}".format
    print(line("work", "target", "everyarch", "PyTorch", "verdict"))
    for row, verdict in zip(table, verdicts, strict=True):
        print(
            line(
                row.work, row.target, row.ours, row.theirs, {True: "met", False: "MISSED", None: "-"}[verdict]
            )
        )
    print(f"{verdicts.count(True)} met, {verdicts.count(False)} missed, {verdicts.count(None)} not judged")


if __name__ == "__main__":
    main()
