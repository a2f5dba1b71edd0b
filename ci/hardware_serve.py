"""Serves small checkpoints on a device, uses them as a client would, and saves the logprobs that they gave."""

from __future__ import annotations

import argparse
import importlib.util
import json
import math
import random
import re
import subprocess
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hardware_checkpoint

Json = dict[str, Any]

MODEL = "small"
# The prompts' lengths, and the replies'. They reach the many-row kernels, and cross blocks as they decode.
LENGTHS = ([1100, 300, 70, 12, 1], 40)
SMALL_LENGTHS = ([70, 12], 8)
HAS_OPENAI = importlib.util.find_spec("openai") is not None


def require(holds: bool, fault: str) -> None:
    if not holds:
        raise SystemExit(f"error: {fault}")


def fetch(url: str, body: Json | None = None) -> Json:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            answer: Json = json.load(response)
            return answer
    except urllib.error.HTTPError as error:
        raise SystemExit(f"error: {url} answered {error.code}: {error.read().decode()}") from error


def create(url: str, **fields: Any) -> Json:
    """A completion, or with `messages` a chat completion."""
    is_chat, extras = "messages" in fields, {"ignore_eos": True, "return_token_ids": True}
    if not HAS_OPENAI:
        return fetch(
            f"{url}/v1/{'chat/' if is_chat else ''}completions", {"model": MODEL, **fields, **extras}
        )
    import openai

    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=direct) as client:
        route: Any = client.chat.completions if is_chat else client.completions
        answer: Json = route.create(model=MODEL, extra_body=extras, **fields).to_dict()
        return answer


@contextmanager
def serving(command: list[str]) -> Iterator[str]:
    """Yields the URL. The server stays in this process's group, which ci/hardware ends after a timeout."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            lines = (re.match(r"ready\s+(http://\S+)", line) for line in server.stdout or ())
            url = next((ready[1] for ready in lines if ready), "")
            if not url:
                # It has said why.
                raise SystemExit(server.wait() or 1)
            yield url
        finally:
            server.terminate()
    require(server.returncode == 0, f"the server ended with status {server.returncode}")


def replies(url: str, vocabulary: int, small: bool) -> list[Json]:
    """Each has its ids, and the logprobs of the last of them. All are asked for at once, to be batched."""
    lengths, new_tokens = SMALL_LENGTHS if small else LENGTHS
    sampling = {"max_tokens": new_tokens, "temperature": 1}

    def complete(length: int) -> Json:
        prompt = random.Random(length).choices(range(vocabulary), k=length)
        choice = create(url, prompt=prompt, echo=True, logprobs=0, seed=length, **sampling)["choices"][0]
        logprobs = choice["logprobs"]["token_logprobs"][1:]
        require(
            len(logprobs) == length - 1 + new_tokens, f"{len(logprobs)} logprobs for a prompt of {length}"
        )
        return {"prompt": prompt, "reply": choice["token_ids"], "logprobs": logprobs}

    def chat() -> Json:
        answer = create(
            url, messages=[{"role": "user", "content": "hello"}], logprobs=True, seed=0, **sampling
        )
        choice = answer["choices"][0]
        require(bool(choice["message"]["content"]), "the chat's reply has no text")
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        require(len(logprobs) == new_tokens, f"{len(logprobs)} logprobs for the chat")
        return {"prompt": answer["prompt_token_ids"], "reply": choice["token_ids"], "logprobs": logprobs}

    with ThreadPoolExecutor(len(lengths) + 1) as pool:
        pending = [pool.submit(chat), *(pool.submit(complete, length) for length in lengths)]
        answers = [answer.result() for answer in pending]
    for answer in answers:
        require(2 * len(set(answer["reply"])) > new_tokens, f"too few tokens differ in {answer['reply']}")
        require(all(-math.inf < logprob <= 0 for logprob in answer["logprobs"]), "a logprob is out of range")
    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", required=True)
    parser.add_argument("--device", required=True, help="everyarch's --device, such as cuda:0")
    parser.add_argument("--checkpoints", required=True, type=Path, help="a folder to write them to")
    parser.add_argument("--replies", required=True, type=Path, help="a file for hardware_transformers.py")
    parser.add_argument("--small", action="store_true", help="a size that the emulator can afford")
    args = parser.parse_args()

    saved: dict[str, dict[str, list[Json]]] = {}
    for family in hardware_checkpoint.FAMILIES:
        vocabulary = hardware_checkpoint.write(args.checkpoints / family, family, args.small)
        command = [args.binary, "serve", str(args.checkpoints / family), "--device", args.device]
        command += ["--served-model-name", MODEL, "--host", "127.0.0.1", "--port", "0"]
        command += ["--max-total-tokens", "512", "--max-num-seqs", "4"] if args.small else []
        by_dtype = saved.setdefault(family, {})
        for dtype in ("auto", "float16"):
            if dtype in by_dtype:
                continue
            with serving([*command, "--dtype", dtype]) as url:
                answers = replies(url, vocabulary, args.small)
                info = fetch(f"{url}/server_info")
                by_dtype[info["dtype"]] = answers
                args.replies.write_text(json.dumps(saved))
                require(
                    info["kernels"] == "tuned",
                    f"{info['kernels']} kernels served {family} in {info['dtype']}",
                )
    client = "the openai client" if HAS_OPENAI else "plain HTTP, as openai is not installed"
    print(f"tuned {info['backend']} kernels served {' and '.join(by_dtype)} to {client}")


if __name__ == "__main__":
    main()
