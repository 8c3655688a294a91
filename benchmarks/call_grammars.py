"""How often a model calls the right tool under each kind of constraint.

    render-serve worker ibm-granite/granite-3.1-1b-a400m-instruct --port 8000
    python benchmarks/call_grammars.py http://127.0.0.1:8000

The URL may be a router's too. For the rows of the portable form, the script takes that form from
the render route, and sends it as the request's own constraint.
"""

import argparse
import asyncio
import json

import httpx

CHAT = "/v1/chat/completions"


def closed(**properties):
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    return schema | {"additionalProperties": False}


TEXT = {"type": "string"}
FUNCTIONS = {
    "get_weather": ("Get the current weather in a city.", closed(city=TEXT)),
    "get_stock_price": ("Get the current price of a stock.", closed(ticker=TEXT)),
}
CITIES = ["Oslo", "Paris", "Tokyo", "Lima", "Cairo", "Boston", "Madrid", "Sydney", "Rome", "Delhi"]
TICKERS = ["IBM", "AAPL", "MSFT", "NVDA", "AMZN", "INTC", "ORCL", "TSLA", "AMD", "NFLX"]
QUESTIONS = [
    *((f"What is the weather in {city} right now?", "get_weather", city) for city in CITIES),
    *((f"What is the stock price of {name} now?", "get_stock_price", name) for name in TICKERS),
]
SCHEMA = {"name": "answer", "schema": closed(answer=TEXT)}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": SCHEMA}}
FORCED = {"tool_choice": "required"}
# Each row has a request's fields, whether its tools are strict, and whether it is portable.
ROWS = {
    "no schema": ({}, False, False),
    "schema, portable": (FORMAT, False, True),
    "schema, own syntax": (FORMAT, False, False),
    "forced, portable": (FORCED, False, True),
    "forced, own syntax": (FORCED, False, False),
    "strict, own syntax": ({}, True, False),
}


async def ask(client, question, fields, strict, portable):
    """The calls in the reply, each as its name and its arguments' values."""
    functions = (
        {"name": name, "description": about, "parameters": schema}
        for name, (about, schema) in FUNCTIONS.items()
    )
    flag = {"strict": True} if strict else {}
    body = {
        "messages": [{"role": "user", "content": question}],
        "tools": [{"type": "function", "function": function | flag} for function in functions],
        "temperature": 0,
        "max_tokens": 60,
    }
    if portable:
        rendered = (await client.post(CHAT + "/render", json=body | fields)).raise_for_status()
        fields = {"structured_outputs": rendered.json()["sampling_params"]["structured_outputs"]}
    (choice,) = (await client.post(CHAT, json=body | fields)).raise_for_status().json()["choices"]
    if choice["finish_reason"] == "length":
        return []
    calls = [call["function"] for call in choice["message"].get("tool_calls") or ()]
    return [(call["name"], *json.loads(call["arguments"]).values()) for call in calls]


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    options = parser.parse_args()
    print("| Request | Replies that call | With just the right call |\n|---|---|---|")
    async with httpx.AsyncClient(base_url=options.url, timeout=None) as client:
        for name in options.rows:
            replies = await asyncio.gather(*(ask(client, q[0], *ROWS[name]) for q in QUESTIONS))
            right = sum(calls == [q[1:]] for calls, q in zip(replies, QUESTIONS, strict=True))
            print(f"| {name} | {sum(map(bool, replies))} | {right} |", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
