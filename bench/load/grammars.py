#!/usr/bin/env python3
"""Measures a stream's gaps beside other requests, whose grammars are usual, slow or refused."""

import asyncio
import time
from contextlib import suppress
from statistics import median
from typing import Any

import aiohttp
from served import Server, completion, parser, serving, streaming

SECONDS = 4
TEXT = {"type": "string", "minLength": 2000}
# Every way to bracket the reply's letters is a parse of its own.
AMBIGUOUS = "start: s\ns: s s | /[a-z ]/"


def forking(choices: int) -> dict[str, Any]:
    """A schema in which each choice doubles the kinds of object."""
    either = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(choices)]
    return {"type": "object", "allOf": either}


async def repeat(server: Server, fields: dict[str, Any], arrivals: list[float]) -> None:
    request = {**completion("Once upon a time", 400), **fields}
    while True:
        with suppress(aiohttp.ClientResponseError, aiohttp.ClientPayloadError):
            async for arrival in server.tokens(request):
                arrivals.append(arrival)


async def main() -> None:
    args, flags = parser(__doc__).parse_known_args()
    neighbours: dict[str, list[dict[str, Any]]] = {
        "nothing": [],
        "a plain stream": [{}],
        "a JSON schema": [{"guided_json": {"type": "object", "properties": {"a": TEXT}, "required": ["a"]}}],
        "a slow grammar": [{"guided_grammar": AMBIGUOUS}],
        "8 slow grammars": [{"guided_grammar": AMBIGUOUS}] * 8,
        "refused schemas": [{"guided_json": forking(40)}],
    }
    async with serving(args.binary, "serve", args.model, *flags) as server:
        # The first builds the tokenizer's tables, and the second is any new grammar.
        for name, fields in [("first", {"regex": "a"}), ("new", {"regex": "b"}), ("no", {})]:
            seconds = await server.first_token({**completion("Hi", 1), **fields})
            print(f"first token with {name} grammar: {seconds * 1e3:.0f} ms")
        for name, requests in neighbours.items():
            async with streaming(server) as stream:
                start, arrivals = time.perf_counter(), list[float]()
                tasks = [asyncio.create_task(repeat(server, fields, arrivals)) for fields in requests]
                await asyncio.sleep(SECONDS)
                gaps = stream.gaps(start, start + SECONDS)
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
            print(
                f"beside {name}: median gap {median(gaps) * 1e3:.1f} ms, largest {max(gaps) * 1e3:.0f} ms; "
                f"the others got {len(arrivals) / SECONDS:.0f} tokens a second"
            )


if __name__ == "__main__":
    asyncio.run(main())
