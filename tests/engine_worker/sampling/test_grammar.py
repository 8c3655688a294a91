"""A random model knows no JSON, so whatever is well formed here is the grammar's doing."""

import json
import re
from unittest import mock

import pytest
from tokenizers import Tokenizer

from render_serve.engine_worker.core.engine import TokenizerInfo
from render_serve.protocol.engine import StructuredOutputs
from render_serve.protocol.errors import RenderError
from tests.support.data import SMOL, model_folder
from tests.support.engines import request, run, tiny_engine, tiny_model

EOS = 2
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "unit": {"enum": ["°C", "°F"]}},
    "required": ["ok", "unit"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_file(str(model_folder(SMOL) / "tokenizer.json"))


@pytest.fixture(scope="module")
def engine(tokenizer):
    # As in many models, the output layer is wider than the tokenizer.
    return tiny_engine(100, tiny_model(vocab_size=49155), TokenizerInfo(tokenizer.to_str()))


def constrained(sampling=None, prompt=(5, 6), **constraint):
    defaults = {"temperature": 1.0, "seed": 0, "max_tokens": 100}
    outputs = StructuredOutputs(**constraint)
    return request(prompt, structured_outputs=outputs, **defaults | (sampling or {}))


def test_each_kind_of_constraint_holds_in_one_batch(engine, tokenizer):
    free = request([5, 6])
    braces = {tokenizer.token_to_id("{"): 50.0, tokenizer.token_to_id("}"): 80.0}
    results = run(
        engine,
        constrained(json=SCHEMA),
        constrained({"logit_bias": braces}, json_object=True),
        constrained({"temperature": 0}, regex=r"[a-c]{3}-\d"),
        constrained(choice=('say "é"\n', "a|b")),
        constrained({"ignore_eos": True}, grammar='start: "x" ("y" | "z") "!"'),
        free,
    )
    schema, anything, regex, choice, lark = (tokenizer.decode(r.tokens[:-1]) for r in results[:5])
    assert json.loads(schema) in [
        {"ok": ok, "unit": u} for ok in (True, False) for u in ("°C", "°F")
    ]
    assert isinstance(json.loads(anything), dict)
    assert re.fullmatch(r"[a-c]{3}-\d", regex)
    assert choice in ('say "é"\n', "a|b")
    assert lark in ("xy!", "xz!")
    assert {(r.tokens[-1], r.deltas[-1].finish_reason) for r in results[:5]} == {(EOS, "stop")}
    assert results[5].tokens == run(engine, free)[0].tokens


@pytest.mark.parametrize("late", [False, True])
def test_overlapped_steps_give_the_same_constrained_tokens(engine, monkeypatch, late):
    requests = [
        constrained(json=SCHEMA),
        constrained({"presence_penalty": 2.0}, regex=r"[a-c]{9}-\d"),
        request([5, 6], max_tokens=20, ignore_eos=True),
    ]
    wanted = [result.tokens for result in run(engine, *requests)]
    monkeypatch.setattr(engine, "overlap", True)
    if late:  # No step waits, so sequences sit out and come back.
        monkeypatch.setattr("render_serve.engine_worker.core.engine._GRACE_SECONDS", 0)
    assert [result.tokens for result in run(engine, *requests)] == wanted


def test_no_mask_is_late_while_the_gpu_is_still_running_the_pass(engine, monkeypatch):
    running = mock.Mock(query=lambda: False)
    monkeypatch.setattr("render_serve.engine_worker.core.engine.mark", lambda device: running)
    monkeypatch.setattr("render_serve.engine_worker.core.engine._GRACE_SECONDS", 0)
    monkeypatch.setattr(engine, "overlap", True)
    engine.add(constrained({"max_tokens": 20}, regex="[a-c]{500}"))
    counts = []
    while engine.busy:
        counts.append(len(engine.step()))
    assert counts == [0, *[1] * 20]


def test_json_may_be_compact_spaced_or_indented_but_not_endless_space(engine, tokenizer):
    def fits(text):
        grammar = engine.grammars.compile(StructuredOutputs(json=SCHEMA))
        for token in tokenizer.encode(text).ids:
            grammar.record(token)
        return grammar.refusal() is None

    value = {"ok": True, "unit": "°C"}
    for style in ({"separators": (",", ":")}, {}, {"indent": 2}):
        assert fits(json.dumps(value, ensure_ascii=False, **style))
    assert not fits("{" + " " * 200)
    assert not fits("{" + "\n" * 200)


def test_the_output_is_free_until_the_marker(engine, tokenizer):
    # The penalty makes the favoured tokens come once each, in order.
    script = {"temperature": 0, "presence_penalty": 50, "logit_bias": {700: 40, 800: 30, 900: 20}}
    (result,) = run(engine, constrained(script, choice=("yes",), after_token_ids=(800, 900)))
    assert result.tokens[:3] == [700, 800, 900]
    assert tokenizer.decode(result.tokens[3:]) == "yes"


def test_before_the_marker_only_the_callers_own_stop_ids_end_the_output(engine, tokenizer):
    script = {"temperature": 0, "presence_penalty": 50, "logit_bias": {EOS: 99, 700: 40, 800: 30}}
    whole, stopped = run(
        engine,
        constrained(script, choice=("yes",), after_token_ids=(800,)),
        constrained(script | {"stop_token_ids": (700,)}, choice=("yes",), after_token_ids=(800,)),
    )
    assert whole.tokens[:2] == [700, 800]
    assert tokenizer.decode(whole.tokens[2:]) == "yes"
    assert stopped.tokens == [700]


def test_a_resumed_sequence_keeps_its_place_in_the_grammar(engine):
    (whole,) = run(engine, constrained(json=SCHEMA))
    moved = constrained({"resumed_tokens": 4}, [5, 6, *whole.tokens[:4]], json=SCHEMA)
    assert run(engine, moved)[0].tokens == whole.tokens[4:]
    with pytest.raises(RenderError, match="resumed tokens"):
        engine.add(constrained({"resumed_tokens": 1}, [5, 900], json=SCHEMA))


def test_min_tokens_holds_until_the_grammar_can_only_end(engine, tokenizer):
    sampling = {"min_tokens": 50, "logit_bias": {EOS: 100.0}}
    (result,) = run(engine, constrained(sampling, regex=r"[0-9]{1,3}"))
    assert len(tokenizer.decode(result.tokens)) == 3
    assert result.deltas[-1].finish_reason == "stop"


@pytest.mark.parametrize(
    "constraint",
    [
        {"json": {"type": "nonsense"}},
        {"json": {"$ref": "#/$defs/missing"}},
        {"json": {"type": "integer", "minimum": 5, "maximum": 1}},
        {"json": {"const": "\ud800"}},
        {"regex": "(unclosed"},
        {"regex": "\ud800"},
        {"grammar": "start: missing"},
        {"choice": ()},
        {"choice": ("a",), "after_token_ids": (1 << 40,)},
    ],
    ids=ascii,
)
def test_an_invalid_constraint_is_refused_before_generation(engine, constraint):
    with pytest.raises(RenderError) as caught:
        engine.add(constrained(**constraint))
    assert caught.value.param == "structured_outputs"
    assert not engine.busy


def test_a_grammar_that_fails_later_ends_its_own_sequence_only(engine, monkeypatch):
    monkeypatch.setattr("render_serve.engine_worker.core.engine._GRACE_SECONDS", 60)
    stuck, free = constrained(choice=("a b c d",)), request([5, 6])
    job = engine.add(stuck)
    engine.step()
    job.sampling.grammar.record(900)  # As a parser's limit does, this leaves it in error.
    other = engine.add(free)
    outputs = dict(engine.step())
    assert isinstance(outputs[job], RenderError)
    assert len(outputs[other].token_ids) == 1
    assert engine.scheduler.running == [other]
    engine.abort(other)


def test_a_tokenizer_that_llguidance_cannot_read_turns_grammars_off(caplog):
    engine = tiny_engine(vocabulary=TokenizerInfo("{}"))
    assert "Constrained output is off" in caplog.text
    assert run(engine, request([5]))[0].tokens
    with pytest.raises(RenderError, match="cannot constrain"):
        engine.add(constrained(json_object=True))
