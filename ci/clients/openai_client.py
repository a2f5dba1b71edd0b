#!/usr/bin/env python3
"""Serves SmolLM2-135M-Instruct, and uses it through the `openai` package as an application would."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, cast

import openai
import pydantic
from launch import MODEL, CheckError, expect, serving
from openai.types.chat import ChatCompletionMessageParam, ChatCompletionToolChoiceOptionParam

# Texts, counts and logprobs are from transformers 5.27.1 in float32.
QUESTION: list[ChatCompletionMessageParam] = [{"role": "user", "content": "What is the capital of France?"}]
QUESTION_TOKENS = 37
ANSWER = "The capital of France is Paris."
ANSWER_LOGPROBS = [-0.1849, -0.0028, -0.0141, -0.0011, -0.0351, -0.0128, -0.2539]
PROMPT = "Sunday, Monday, Tuesday"
PROMPT_LOGPROBS = [-3.0908, -4.9225, -0.2240, -0.9939]
CONTINUATION = ", Wednesday, Thursday"
MEAN_LOGPROB_ERROR = 0.05
WORST_LOGPROB_ERROR = 0.1

KEY = "the-key"
# The model's template shows no thinking, so the parser has to be named.
FLAGS = ["--api-key", KEY, "--reasoning-parser", "qwen3"]
BLOCK_TOKENS = 16


class Capital(pydantic.BaseModel):
    """Records a country's capital."""

    city: Literal["Berlin", "Paris", "Rome"]
    coastal: bool


class Clock(pydantic.BaseModel):
    """Tells the time."""


def expect_close(what: str, actual: Sequence[float], expected: Sequence[float]) -> None:
    expect(f"count of {what}", len(actual), len(expected))
    errors = [abs(a - b) for a, b in zip(actual, expected, strict=True)]
    mean, worst = sum(errors) / len(errors), max(errors)
    if not (mean < MEAN_LOGPROB_ERROR and worst < WORST_LOGPROB_ERROR):
        raise CheckError(f"{what}: {actual} are {mean:.3f} from {expected} on average, and up to {worst:.3f}")


def models(client: openai.OpenAI) -> None:
    expect("models", [model.id for model in client.models.list()], [MODEL])
    expect("one model", client.models.retrieve(MODEL).id, MODEL)


def chat(client: openai.OpenAI) -> None:
    reply = client.chat.completions.create(
        model=MODEL, messages=QUESTION, temperature=0, max_completion_tokens=7, logprobs=True, top_logprobs=2
    )
    choice = reply.choices[0]
    expect("answer", (choice.message.content, choice.finish_reason), (ANSWER, "length"))
    expect("prompt tokens", reply.usage and reply.usage.prompt_tokens, QUESTION_TOKENS)
    tokens = (choice.logprobs.content if choice.logprobs else None) or []
    expect_close("logprobs", [token.logprob for token in tokens], ANSWER_LOGPROBS)
    expect("likeliest tokens", "".join(token.top_logprobs[0].token for token in tokens), ANSWER)


def chat_stream(client: openai.OpenAI) -> None:
    with client.chat.completions.stream(
        model=MODEL,
        messages=QUESTION,
        temperature=0,
        stop=["is Paris"],
        stream_options={"include_usage": True},
    ) as stream:
        reply = stream.get_final_completion()
    choice = reply.choices[0]
    expect("role", choice.message.role, "assistant")
    expect("answer", (choice.message.content, choice.finish_reason), ("The capital of France ", "stop"))
    expect("tokens", reply.usage and reply.usage.total_tokens, QUESTION_TOKENS + 6)


def completion(client: openai.OpenAI) -> None:
    reply = client.completions.create(model=MODEL, prompt=[PROMPT, PROMPT], temperature=0, max_tokens=4)
    expect("texts", [choice.text for choice in reply.choices], [CONTINUATION, CONTINUATION])
    chunks = client.completions.create(model=MODEL, prompt=PROMPT, temperature=0, max_tokens=4, stream=True)
    expect("chunks", [chunk.choices[0].text for chunk in chunks], [",", " Wednesday", ",", " Thursday"])


def scored_prompt(client: openai.OpenAI) -> None:
    choice = client.completions.create(
        model=MODEL, prompt=PROMPT, echo=True, logprobs=1, max_tokens=0
    ).choices[0]
    expect("echo", choice.text, PROMPT)
    expect("offsets", choice.logprobs and choice.logprobs.text_offset, [0, 6, 7, 14, 15])
    logprobs = (choice.logprobs.token_logprobs if choice.logprobs else None) or []
    expect("first logprob", logprobs[:1], [None])
    expect_close("logprobs", logprobs[1:], PROMPT_LOGPROBS)


def choices(client: openai.OpenAI) -> None:
    with client.chat.completions.stream(
        model=MODEL, messages=QUESTION, temperature=0, max_completion_tokens=7, n=3, stop="Paris"
    ) as stream:
        reply = stream.get_final_completion()
    texts = [(choice.index, choice.message.content) for choice in reply.choices]
    expect("choices", texts, [(index, "The capital of France is ") for index in range(3)])


def cached_tokens(client: openai.OpenAI) -> None:
    def cached(salt: str) -> int | None:
        usage = client.chat.completions.create(
            model=MODEL, messages=QUESTION, max_completion_tokens=1, extra_body={"cache_salt": salt}
        ).usage
        return usage.prompt_tokens_details.cached_tokens if usage and usage.prompt_tokens_details else None

    whole_blocks = QUESTION_TOKENS // BLOCK_TOKENS * BLOCK_TOKENS
    expect("cached tokens", [cached("one"), cached("two"), cached("one")], [0, 0, whole_blocks])


def structured_output(client: openai.OpenAI) -> None:
    """The package checks the reply against the class."""
    reply = client.chat.completions.parse(
        model=MODEL, messages=QUESTION, temperature=0, max_completion_tokens=64, response_format=Capital
    )
    parsed = reply.choices[0].message.parsed
    expect("city", parsed and parsed.city, "Paris")
    chosen = client.chat.completions.create(
        model=MODEL,
        messages=QUESTION,
        temperature=0,
        extra_body={"structured_outputs": {"choice": ["No idea.", ANSWER]}},
    )
    expect("choice", chosen.choices[0].message.content, ANSWER)


def tool_calls(client: openai.OpenAI) -> None:
    """The package joins the deltas, and checks the arguments against the tool's class."""
    capital, clock = (openai.pydantic_function_tool(tool) for tool in (Capital, Clock))
    named: ChatCompletionToolChoiceOptionParam = {"type": "function", "function": {"name": "Capital"}}
    required: ChatCompletionToolChoiceOptionParam = "required"
    for tools, tool_choice, kind in (([clock, capital], named, Capital), ([clock], required, Clock)):
        with client.chat.completions.stream(
            model=MODEL,
            messages=QUESTION,
            temperature=0,
            max_completion_tokens=96,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=False,
        ) as stream:
            choice = stream.get_final_completion().choices[0]
        calls = choice.message.tool_calls or []
        made = [(call.function.name, type(call.function.parsed_arguments)) for call in calls]
        expect("calls", (made, choice.finish_reason), ([(kind.__name__, kind)], "tool_calls"))

    # Applications send the reply back as the package gave it.
    turns = [*QUESTION, choice.message, {"role": "tool", "tool_call_id": calls[0].id, "content": "Noon"}]
    reply = client.chat.completions.create(
        model=MODEL,
        messages=cast(list[ChatCompletionMessageParam], turns),
        tools=tools,
        tool_choice="none",
        max_completion_tokens=1,
    )
    expect("calls after the result", reply.choices[0].message.tool_calls, None)


def thinking(client: openai.OpenAI) -> None:
    """The model never ends a thought that the prompt has begun, so all that it writes is thinking."""
    messages: list[ChatCompletionMessageParam] = [*QUESTION, {"role": "assistant", "content": "<think>"}]
    reply = client.chat.completions.create(
        model=MODEL,
        messages=messages,
        temperature=0,
        max_completion_tokens=4,
        extra_body={"continue_final_message": True, "min_tokens": 4},
    )
    message = reply.choices[0].message.model_dump()
    expect("content", message["content"], "")
    expect("both fields", message["reasoning"], message["reasoning_content"] or "some text")
    details = reply.usage.completion_tokens_details if reply.usage else None
    expect("reasoning tokens", details and details.reasoning_tokens, 4)


def errors(client: openai.OpenAI) -> None:
    def refusal(request: Callable[[], object]) -> object:
        try:
            return request()
        except openai.APIStatusError as error:
            return type(error), error.param, error.code, bool(error.request_id)

    create = client.chat.completions.create
    expect(
        "another key",
        refusal(client.with_options(api_key="another").models.list),
        (openai.AuthenticationError, None, "invalid_api_key", True),
    )
    expect(
        "another model",
        refusal(lambda: create(model="another", messages=QUESTION)),
        (openai.NotFoundError, "model", "model_not_found", True),
    )
    expect(
        "too many tokens",
        refusal(lambda: create(model=MODEL, messages=QUESTION, max_tokens=100_000, stream=True)),
        (openai.BadRequestError, "max_tokens", "context_length_exceeded", True),
    )
    expect(
        "a temperature out of range",
        refusal(lambda: create(model=MODEL, messages=QUESTION, temperature=-1)),
        (openai.BadRequestError, "temperature", None, True),
    )


CHECKS = (
    models,
    errors,
    chat,
    chat_stream,
    completion,
    scored_prompt,
    choices,
    cached_tokens,
    structured_output,
    tool_calls,
    thinking,
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the everyarch binary")
    args = parser.parse_args()
    try:
        with serving([str(args.binary.absolute())], FLAGS, start_seconds=600) as url:
            direct = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, http_client=direct)
            for check in CHECKS:
                check(client)
                print(f"ok     {check.__name__}", flush=True)
    except (CheckError, OSError) as error:
        print(f"FAILED {error}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
