#!/usr/bin/env python3
"""Serves Granite 3.1 1B-A400M, a real mixture of experts, to the `openai` package, and compares it with transformers.

On chat text, transformers' own bfloat16 logprobs are far from its float32 ones, as routing turns on near ties. So
logprobs are compared in float32, and in the default format only the answer is.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import openai
from launch import CheckError, expect, serving
from openai.types.chat import (
    ChatCompletionFunctionToolParam,
    ChatCompletionMessageParam,
    ChatCompletionToolChoiceOptionParam,
)

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

# Texts, counts and logprobs are from transformers 5.27.1 in float32. The template's own system prompt has the date.
QUESTION: list[ChatCompletionMessageParam] = [
    {"role": "system", "content": "You answer in one sentence."},
    {"role": "user", "content": "What is the capital of France?"},
]
QUESTION_TOKENS = 26
ANSWER = "The capital of France is Paris."
# Of the runner-up to each token of the answer: the tokens' own are too near zero to show an error.
RUNNER_UP_LOGPROBS = [-2.7850, -10.598, -6.8054, -13.989, -9.4383, -10.339, -13.894, -8.2936]
PROMPT = "A lighthouse keeper climbed the stairs each evening to trim the wick and wind the clockwork."
PROMPT_LOGPROBS = [
    *[-12.3216, -5.6206, -2.7652, -0.0405, -8.8695, -0.8445, -0.9719, -2.2896, -0.3014, -7.3147, -2.5113],
    *[-0.0003, -1.263, -8.747, -0.2148, -3.611, -1.133, -2.8707, -5.8737, -0.6237, -3.5419, -1.8102, -1.7798],
]
WORST_LOGPROB_ERROR = 0.002

WEATHER: ChatCompletionFunctionToolParam = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Gets the weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
WEATHER_QUESTION: list[ChatCompletionMessageParam] = [
    {
        "role": "system",
        "content": "You are a helpful assistant with access to the following tools. When a tool is required to "
        "answer the user's query, respond with <|tool_call|> followed by a JSON list of tools used.",
    },
    {"role": "user", "content": "What is the weather in Oslo?"},
]
WEATHER_TOKENS = 151
# The template drops `tool_calls`, so transformers was given the call as the assistant's text.
WEATHER_TOKENS_WITH_RESULT = 195


def expect_close(what: str, actual: Sequence[float], expected: Sequence[float]) -> None:
    expect(f"count of {what}", len(actual), len(expected))
    errors = [abs(a - b) for a, b in zip(actual, expected, strict=True)]
    if not all(error < WORST_LOGPROB_ERROR for error in errors):
        raise CheckError(f"{what}: {actual} are up to {max(errors):.4f} from {expected}")
    print(f"       {what} are within {max(errors):.4f}")


def chat(client: openai.OpenAI) -> None:
    with client.chat.completions.stream(
        model=MODEL, messages=QUESTION, temperature=0, max_tokens=30, stream_options={"include_usage": True}
    ) as stream:
        reply = stream.get_final_completion()
    expect("answer", (reply.choices[0].message.content, reply.choices[0].finish_reason), (ANSWER, "stop"))
    expect("prompt tokens", reply.usage and reply.usage.prompt_tokens, QUESTION_TOKENS)


def tools(client: openai.OpenAI) -> None:
    choices: list[ChatCompletionToolChoiceOptionParam] = [
        "auto",
        "required",
        {"type": "function", "function": {"name": "get_weather"}},
    ]
    for choice in choices:
        with client.chat.completions.stream(
            model=MODEL,
            messages=WEATHER_QUESTION,
            tools=[WEATHER],
            tool_choice=choice,
            temperature=0,
            max_tokens=60,
            stream_options={"include_usage": True},
        ) as stream:
            reply = stream.get_final_completion()
        calls = reply.choices[0].message.tool_calls or []
        expect(f"finish with {choice}", reply.choices[0].finish_reason, "tool_calls")
        expect(
            f"calls with {choice}",
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            [("get_weather", {"city": "Oslo"})],
        )
        expect("prompt tokens", reply.usage and reply.usage.prompt_tokens, WEATHER_TOKENS)
    call = calls[0]
    history: list[ChatCompletionMessageParam] = [
        *WEATHER_QUESTION,
        {
            "role": "assistant",
            "tool_calls": [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.function.name, "arguments": call.function.arguments},
                }
            ],
        },
        {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 7, "sky": "rain"}'},
    ]
    answer = client.chat.completions.create(
        model=MODEL, messages=history, tools=[WEATHER], temperature=0, max_tokens=60
    )
    expect("prompt tokens", answer.usage and answer.usage.prompt_tokens, WEATHER_TOKENS_WITH_RESULT)
    # Its wording turns on a near tie.
    text = answer.choices[0].message.content or ""
    expect(f"the result is in {text!r}", "7" in text and "rain" in text, True)


def logprobs(client: openai.OpenAI) -> None:
    scored = client.completions.create(model=MODEL, prompt=PROMPT, echo=True, logprobs=1, max_tokens=0)
    prompt = scored.choices[0].logprobs
    expect_close("prefill logprobs", ((prompt.token_logprobs if prompt else None) or [])[1:], PROMPT_LOGPROBS)
    reply = client.chat.completions.create(
        model=MODEL, messages=QUESTION, temperature=0, max_tokens=8, logprobs=True, top_logprobs=2
    )
    tokens = (reply.choices[0].logprobs.content if reply.choices[0].logprobs else None) or []
    expect_close("decode logprobs", [token.top_logprobs[1].logprob for token in tokens], RUNNER_UP_LOGPROBS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the everyarch binary")
    binary = str(parser.parse_args().binary.absolute())
    try:
        for dtype, checks in [("auto", [chat, tools]), ("float32", [chat, logprobs])]:
            flags = [
                "--device",
                "cpu",
                "--dtype",
                dtype,
                "--max-model-len",
                "1024",
                "--max-total-tokens",
                "2048",
            ]
            with serving([binary], flags, start_seconds=1200, model=MODEL) as url:
                direct = openai.DefaultHttpxClient(trust_env=False)
                client = openai.OpenAI(
                    base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=direct
                )
                for check in checks:
                    check(client)
                    print(f"ok     {check.__name__} in {dtype}", flush=True)
    except (CheckError, OSError) as error:
        print(f"FAILED {error}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
