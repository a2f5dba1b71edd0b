#!/usr/bin/env python3
"""Quantises SmolLM2 to Q4_K_M with llama.cpp's tools, and serves that one file to the `openai` package.

Logprobs are compared with transformers, which reads the same file. Then each real vocabulary in llama.cpp's source
must give the ids that its original tokenizer gave.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import openai
import torch
import transformers
from granite import expect_close
from launch import MODEL, CheckError, expect, serving
from openai.types.chat import ChatCompletionMessageParam
from peers.install import Peers, run

QUESTION: list[ChatCompletionMessageParam] = [{"role": "user", "content": "What is the capital of France?"}]
PROMPT = "A lighthouse keeper climbed the stairs each evening to trim the wick and wind the clockwork."
SEPARATOR = "\n__ggml_vocab_test__\n"
VOCABULARIES = ["gemma-4", "gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2"]


@contextmanager
def client_of(binary: Path, file: Path, *flags: str) -> Iterator[openai.OpenAI]:
    usual = ["--device", "cpu", "--max-model-len", "1024", "--max-total-tokens", "2048"]
    with serving([str(binary)], [*usual, *flags], start_seconds=600, model=str(file)) as url:
        direct = openai.DefaultHttpxClient(trust_env=False)
        yield openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=direct)


def chat(client: openai.OpenAI) -> None:
    name = client.models.list().data[0].id
    with client.chat.completions.stream(
        model=name, messages=QUESTION, temperature=0, max_tokens=200, stream_options={"include_usage": True}
    ) as stream:
        reply = stream.get_final_completion()
    text, finish = reply.choices[0].message.content or "", reply.choices[0].finish_reason
    expect(
        f"{text!r} is the answer", (text.startswith("The capital of France is Paris"), finish), (True, "stop")
    )
    original = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompt = original.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    expect("prompt tokens", reply.usage and reply.usage.prompt_tokens, len(prompt))


def logprobs(client: openai.OpenAI, file: Path) -> None:
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL).encode(PROMPT))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        file.parent, gguf_file=file.name, dtype=torch.float32
    )
    expected = (
        model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None]).flatten().tolist()
    )
    reply = client.completions.create(model=str(file), prompt=PROMPT, max_tokens=1, echo=True, logprobs=0)
    found = reply.choices[0].logprobs and reply.choices[0].logprobs.token_logprobs
    expect_close("logprobs", (found or [])[1:-1], expected)


def vocabulary(client: openai.OpenAI, file: Path) -> None:
    texts = Path(f"{file}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    for text, line in zip(texts, Path(f"{file}.out").read_text().splitlines(), strict=True):
        # Since its version 5, transformers gives Llama 2 no second space before one that starts a text.
        if "llama-spm" in file.name and text.startswith(" "):
            continue
        body = {"prompt": text, "add_special_tokens": False}
        reply = client.post(str(client.base_url.join("/tokenize")), body=body, cast_to=dict[str, object])
        expect(f"{file.name}'s ids for {text!r}", reply["tokens"], [int(word) for word in line.split()])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the everyarch binary")
    parser.add_argument("cache", type=Path, help="where llama.cpp's source and the 16-bit file go")
    parser.add_argument("quantize", type=Path, help="llama-quantize")
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    peers = Peers(args.cache.resolve(), MODEL, Path(sys.executable))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "SmolLM2-Q4_K_M.gguf")
        run(args.quantize, peers.gguf("f16"), file, "Q4_K_M")
        try:
            with client_of(args.binary, file) as client:
                chat(client)
            with client_of(args.binary, file, "--dtype", "float32") as client:
                logprobs(client, file)
            for name in VOCABULARIES:
                own = peers.tree / f"models/ggml-vocab-{name}.gguf"
                with client_of(args.binary, file, "--tokenizer", str(own)) as client:
                    vocabulary(client, own)
        except (CheckError, OSError) as error:
            print(f"FAILED {error}")
            return 1
    print(f"ok     a chat, logprobs and {len(VOCABULARIES)} vocabularies")
    return 0


if __name__ == "__main__":
    sys.exit(main())
