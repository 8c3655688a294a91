import random

from render_serve.pipeline.sequences import read_options
from render_serve.protocol.engine import TokenDelta
from render_serve.protocol.reply import Usage
from render_serve.reply.sequence import SequenceReader
from tests.support.dialects import CHAT, HI, TOOL, agent_renderer, read_call, says_call
from tests.support.replies import NO_PROMPT

PIECES = [
    "<think>",
    "</think>",
    "Some words. ",
    "\n\n",
    "é🙂",
    says_call(item="a b"),
    "<tool",
    "END",
]
FIELDS = {
    "tools": [TOOL],
    "stop": ["END", "words. S"],
    "include_stop_str_in_output": True,
    "include_reasoning": False,
    "parallel_tool_calls": False,
    "min_tokens": 9,
}


def test_the_short_way_to_read_a_token_agrees_with_the_plain_one():
    renderer, rng = agent_renderer(), random.Random(0)
    replies, encode = renderer.served_as().replies, renderer.tokenizer.backend.encode
    stops = 0
    for _ in range(300):
        fields = {name: value for name, value in FIELDS.items() if rng.random() < 0.4}
        call = read_call(CHAT, {"messages": HI, **fields})
        options = read_options(call, call.prompts[0])
        quick, plain = (
            SequenceReader(0, replies.reader(NO_PROMPT, options), call.reply, Usage(9))
            for _ in range(2)
        )
        ids = encode("".join(rng.choices(PIECES, k=8))).ids
        while ids:
            count = rng.choice([0, 1, 1, 1, 1, 3])
            delta = TokenDelta(ids[:count], cached_tokens=rng.choice([None] * 9 + [4]))
            step = plain.read(delta)
            assert (quick.read_more(delta), quick.usage) == (step, plain.usage)
            stops += step.finish_reason is not None
            ids = [] if step.finish_reason else ids[count:]
    assert stops > 30
