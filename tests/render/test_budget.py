import contextvars
import json
import tracemalloc
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models

from render_serve.protocol.errors import LimitError
from render_serve.render import budget
from render_serve.render.encoding.encoder import make_encoder
from render_serve.render.options import RenderOptions
from tests.support.chats import say
from tests.support.code_formats import stand_in
from tests.support.toy_model import FULL, toy_renderer

TEXT = st.text('"\\[{,:aé\n', max_size=6)
VALUES = st.recursive(
    st.none() | st.integers() | TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner)
)


def plain_cost(value):
    """The same prices, from the parsed value."""
    if not isinstance(value, dict | list):
        return budget._STRING_BYTES if isinstance(value, str) else 0
    cost = budget._CONTAINER_BYTES + max(len(value) - 1, 0) * budget.VALUE_BYTES
    if isinstance(value, dict):
        cost += len(value) * (budget.VALUE_BYTES + budget._KEY_BYTES)
        value = [*value, *value.values()]
    return cost + sum(map(plain_cost, value))


@given(VALUES, st.booleans(), st.integers(1, 20))
def test_json_is_priced_by_its_structure_whatever_its_strings_hold(value, escape, step):
    data = json.dumps(value, ensure_ascii=escape).encode()
    with patch.object(budget, "_JSON_STEP", step):
        assert budget.json_cost(data) == len(data) + plain_cost(value)


def render_within(limit, renderer, messages):
    def render():
        budget.current.set(budget.RequestBudget(limit))
        return renderer.render({"messages": messages})

    return contextvars.copy_context().run(render)


def call(name):
    return {"id": "1", "type": "function", "function": {"name": name, "arguments": "{}"}}


def test_harmony_pays_for_a_name_in_each_result():
    asked = [say("user", "Q"), say("assistant", "", tool_calls=[call("f" * 10_000)])]
    result, renderer = say("tool", "A", tool_call_id="1"), stand_in("harmony").renderer
    assert render_within(8 << 20, renderer, [*asked, result]).text.count("f" * 10_000) == 2
    with pytest.raises(LimitError, match="repeated for each result"):
        render_within(8 << 20, renderer, [*asked, *[result] * 1000])


def test_calls_that_get_a_turn_each_pay_for_the_fields_of_their_message(tmp_path):
    one_call = "{% for m in messages %}{% if m.tool_calls | length > 1 %}{{ raise_exception('') }}"
    renderer = toy_renderer(tmp_path, one_call + "{% endif %}{% endfor %}" + FULL)
    fields = dict.fromkeys(map(str, range(1000)), 1)
    messages = [say("user", "Q"), say("assistant", "", tool_calls=[call("f")] * 1000, **fields)]
    with pytest.raises(LimitError, match="repeated for each call"):
        render_within(8 << 20, renderer, messages)


def test_special_tokens_fit_the_budget_or_are_refused_by_name():
    """A text is encoded in pieces, unless each of its tokens takes the space before it."""
    backend = Tokenizer(models.BPE({" ": 0}, []))
    backend.add_special_tokens(["<|plain|>", AddedToken("<|strip|>", lstrip=True)])
    encoder, limit = make_encoder(backend, RenderOptions(encoder="tokenizers")), 16 << 20

    def encode(text):
        budget.current.set(budget.RequestBudget(limit))
        return encoder.encode(text).ids

    with pytest.raises(LimitError, match="the prompt's special tokens"):
        contextvars.Context().run(encode, " <|strip|>" * 60_000)
    tracemalloc.start()
    try:
        assert len(contextvars.Context().run(encode, "<|plain|>" * 60_000)) == 60_000
        assert tracemalloc.get_traced_memory()[1] < 60_000 * 2 * budget.TOKEN_BYTES
    finally:
        tracemalloc.stop()
