"""Tokens per CPU second from token deltas to server-sent events, early and late in a reply.

    python benchmarks/reply_stream.py [MODEL]

Each delta holds one token, which is the dearest case. The path is the one that the routes run:
detokenizer, stop strings, reasoning and tool-call parsers, and the dialect's event encoding.
"""

import argparse
import json
import statistics
import time
from pydoc_data.topics import topics

import numpy as np

from render_serve import Renderer
from render_serve.dialects.fields import DEFAULT_RULES
from render_serve.dialects.logprobs import TokenNames
from render_serve.dialects.registry import CHAT, MESSAGES, RESPONSES
from render_serve.dialects.writing import Reply
from render_serve.pipeline.derender import Derender
from render_serve.pipeline.sequences import read_options
from render_serve.protocol.engine import TokenDelta
from render_serve.reply.reply_format import ReplyFormat
from render_serve.reply.sequence import SequenceReader

WINDOW = 2000
LATE = 16_000  # The late window starts here.
TURN = 50
ROUNDS = 3

PROSE = "\n".join(topics[name] for name in sorted(topics))[:150_000]
ROWS = [{"id": at, "word": word} for at, word in enumerate(PROSE.split()[:3000])]
OUTPUTS = {
    "content": PROSE,
    "reasoning": "<think>" + PROSE,
    "arguments": '<tool_call>\n{"name": "write", "arguments": ' + json.dumps({"text": PROSE}),
    "records": '<tool_call>\n{"name": "write", "arguments": ' + json.dumps({"rows": ROWS}),
}
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
MESSAGE = {"messages": [{"role": "user", "content": "Write."}]}
FUNCTION = {"name": "write", "parameters": SCHEMA}
STOP = {"stop": ["\nObservation:"], "stop_sequences": ["\nObservation:"]}
BODIES = {
    CHAT: MESSAGE | STOP | {"tools": [{"type": "function", "function": FUNCTION}]},
    RESPONSES: STOP | {"input": "Write.", "tools": [{"type": "function", **FUNCTION}]},
    MESSAGES: MESSAGE | STOP | {"tools": [{"name": "write", "input_schema": SCHEMA}]},
}


def stream(replies, dialect):
    """A function that takes the next token and returns its events."""
    call = dialect.read(BODIES[dialect], DEFAULT_RULES)
    names = TokenNames(replies.token_bytes)
    reply = Reply(id="r", model="m", created=0, call=call, names=names, request=BODIES[dialect])
    reader = replies.reader(np.empty(0, np.uint32), read_options(call, call.prompts[0]))
    sequence, writer = SequenceReader(0, reader, call.reply, reply.usage), dialect.writer(reply)
    writer.open()
    return lambda token: writer.step(*sequence.steps(TokenDelta([token])))


def derender(model):
    """The same for derender, where each token is a request of its own."""
    body = {"stream": True, "chat_request": BODIES[CHAT], "prompt_token_ids": []}

    def feed(token):
        body["generate_chunk"] = {"request_id": "r", "choices": [{"token_ids": [token]}]}
        reply, _ = Derender(model, body, DEFAULT_RULES, chat=True).run()
        body["stream_state"] = reply["stream_state"]
        return reply["chunk"]["choices"][0]["delta"]

    return feed


def rates(make_feed, ids, rounds):
    """Medians of the early and the late rate. The two windows take turns, to share any noise."""
    results = []
    for _ in range(rounds):
        feeds = {0: make_feed(), LATE: make_feed()}
        for token in ids[:LATE]:
            feeds[LATE](token)
        seconds, written = dict.fromkeys(feeds, 0.0), 0
        for offset in range(0, WINDOW, TURN):
            for start, feed in feeds.items():
                tokens = ids[start + offset : start + offset + TURN]
                started = time.process_time()
                written += sum([bool(feed(token)) for token in tokens])
                seconds[start] += time.process_time() - started
        if written < WINDOW:
            raise SystemExit(f"only {written} of {2 * WINDOW} tokens gave an event")
        results.append([WINDOW / spent for spent in seconds.values()])
    return map(statistics.median, zip(*results, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    model = parser.parse_args().model
    renderer = Renderer.from_pretrained(model, tool_call_parser="hermes", reasoning_parser="qwen3")
    replies = ReplyFormat(renderer)
    encode = renderer.tokenizer.backend.encode
    ids = {kind: encode(text, add_special_tokens=False).ids for kind, text in OUTPUTS.items()}

    def report(route, kind, make_feed, rounds):
        early, late = rates(make_feed, ids[kind], rounds)
        print(f"| `{route}` | {kind} | {early:,.0f} | {late:,.0f} | {late / early:.2f} |")

    print(f"| Route | Output | From token 0 | From token {LATE:,} | Ratio |\n|---|---|---|---|---|")
    for dialect in BODIES:
        for kind in OUTPUTS:
            report(dialect.path, kind, lambda dialect=dialect: stream(replies, dialect), ROUNDS)
    report(f"{CHAT.path}/derender", "arguments", lambda: derender(renderer.served_as()), 1)


if __name__ == "__main__":
    main()
