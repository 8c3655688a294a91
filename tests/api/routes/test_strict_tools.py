"""The two forms of a constraint on the routes, and the warning when neither holds."""

import pytest

from render_serve.protocol.engine import NOT_STRICT
from render_serve.reply import reply_format
from tests.support.dialects import CHAT, GENERATE, HI, TOOL, codes, sse

STRICT = {"messages": HI, "tools": [TOOL | {"function": TOOL["function"] | {"strict": True}}]}


def test_a_strict_tool_gets_a_grammar(post, engine):
    assert codes(post(CHAT, STRICT)) == []
    sampling = engine.requests[0].sampling
    assert sampling.structured_outputs is None
    assert TOOL["function"]["name"] in sampling.own_syntax.grammar


@pytest.mark.parametrize(
    "fields", [{"structured_outputs": {"regex": "a"}}, {"min_tokens": 1}, {"ignore_eos": True}]
)
def test_a_strict_tool_that_is_not_enforced_earns_a_warning(post, engine, fields):
    assert codes(post(CHAT, STRICT | fields)) == ["strict_not_enforced"]
    assert engine.requests[0].sampling.own_syntax is None
    assert codes(post(CHAT, STRICT | {"tool_choice": "required"})) == []


def test_a_grammar_does_not_keep_the_model_from_a_callers_stop_token(post, engine):
    ends, word = engine.eos, engine.encode("a")[0]
    assert codes(post(CHAT, STRICT | {"stop_token_ids": [ends, word]})) == []
    special = min(token for token in engine.renderer.tokenizer.added_tokens if token != ends)
    assert codes(post(CHAT, STRICT | {"stop_token_ids": [special]})) == ["strict_not_enforced"]
    assert engine.requests[-1].sampling.own_syntax is None


def test_a_chat_cannot_bring_a_grammar_in_its_extra_arguments(post):
    body = {"messages": HI, "vllm_xargs": {"own_syntax": {"grammar": 'start: "a"'}}}
    assert codes(post(CHAT, body)) == ["extra_args_ignored"]


def test_an_engine_that_leaves_the_grammar_has_its_warning_passed_on(post, client, engine):
    engine.warnings.append(NOT_STRICT)
    assert codes(post(CHAT, STRICT)) == ["strict_not_enforced"]
    first, *others = sse(client.post(CHAT, json=STRICT | {"stream": True}).text)
    assert codes(first) == ["strict_not_enforced"]
    assert "warnings" not in str(others)


def test_a_later_sequence_has_its_warning_passed_on(post, engine):
    def respond(request):
        engine.warnings = [NOT_STRICT] * (len(engine.requests) > 1)
        return "Hi"

    engine.respond = respond
    assert codes(post(CHAT, STRICT | {"n": 3})) == ["strict_not_enforced"]


def test_a_render_reply_stays_portable_and_our_generate_route_finds_the_grammar(post, engine):
    forced = STRICT | {"tool_choice": "required"}
    assert "structured_outputs" not in post(CHAT + "/render", STRICT)["sampling_params"]
    rendered = post(CHAT + "/render", forced)
    portable = rendered["sampling_params"]["structured_outputs"]["grammar"]
    assert '"type": "array"' in portable
    assert "<tool_call>" not in portable
    assert codes(post(GENERATE, rendered)) == []
    post(CHAT, forced)
    by_ids, by_chat = (request.sampling.own_syntax for request in engine.requests)
    assert by_ids.grammar == by_chat.grammar


def test_a_callers_grammar_in_own_syntax_is_measured(post):
    chain = "".join(f"r{n}: r{n + 1}\n" for n in range(600))
    params = {"extra_args": {"own_syntax": {"grammar": f'start: r0\n{chain}r600: "a"'}}}
    error = post(GENERATE, {"token_ids": [1], "sampling_params": params}, 413)["error"]
    assert error["param"] == "sampling_params.extra_args.own_syntax.grammar"


def test_a_next_turn_makes_no_new_grammar(post, engine, monkeypatch):
    made, make = [], reply_format.own_syntax
    monkeypatch.setattr(reply_format, "own_syntax", lambda *given: made.append(1) or make(*given))
    history = [{"role": "user", "content": "A long question. " * 600}]
    for parallel in (True, True, True, False):
        history += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?"}]
        post(CHAT, STRICT | {"messages": history, "parallel_tool_calls": parallel})
    assert len(made) == 2
    assert len({request.sampling.own_syntax.grammar for request in engine.requests}) == 2
