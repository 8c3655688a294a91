import io
import itertools
import json

import pytest
from click.testing import CliRunner

from render_serve import SetupError
from render_serve.cli.render import command
from render_serve.cli.request_files import read_requests
from tests.support.chats import answer, call, calling, say, tool
from tests.support.toy_model import toy_tokenizer, write_toy_model

TEMPLATE = """\
{% if tools %}{{ tools | tojson }}{% endif %}
{% for m in messages %}
<|im_start|>{{ m.role }}
{{ m.content or '' }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
TALK = [say("user", "Hi"), say("assistant", "Yo")]
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = write_toy_model(tmp_path_factory.mktemp("model"), TEMPLATE)

    def run(rows, *flags):
        arguments = [str(folder), "--encoder", "tokenizers", "--return-assistant-tokens-mask"]
        data = rows if isinstance(rows, bytes) else "\n".join(map(json.dumps, rows))
        return CliRunner().invoke(command, [*arguments, *flags], data, catch_exceptions=False)

    return run


def table(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def text(ids):
    return toy_tokenizer().decode(list(ids), skip_special_tokens=False)


def paths(row):
    return [span["path"] for span in row["message_spans"]]


def test_rows_as_data_sets_have_them(run):
    columns = {"id": 7, "prompt": "Hi", "n": 0, "seed": "x", "thinking": "Hm.", "input_ids": [1]}
    result = run(
        [
            TALK,
            {"messages": TALK, "tools": None, "system": "", **columns},
            {"messages": json.dumps(TALK), "tools": ""},
            {"conversations": SHAREGPT},
            {"conversation": TALK},
            {"input": TALK},
            {"url": "/v1/messages", "body": {"messages": TALK}},
        ]
    )
    for row in (rows := table(result)):
        ids = row["token_ids"]
        assert text(ids) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nYo<|im_end|>\n"
        assert text(itertools.compress(ids, row["assistant_tokens_mask"])) == "Yo<|im_end|>"
    assert [(row["index"], row["line"]) for row in rows] == [*enumerate(range(1, 8))]
    assert paths(rows[3]) == ["conversations[0]", "conversations[1]"]
    assert result.stderr == f"columns that were not read: {', '.join(columns)}\n"


def test_tools_as_text_and_a_system_column_beside_chat_messages(run):
    messages = [TALK[0], calling(call('{"item": "nut"}')), answer("41"), TALK[1]]
    bare = tool()["function"]
    plain, *others = table(
        run(
            [
                {"messages": [say("system", "Count."), *messages], "tools": [tool()]},
                {"system": "Count.", "messages": messages, "tools": json.dumps([tool()])},
                {"system": "Count.", "messages": messages, "tools": [json.dumps(bare)]},
            ]
        )
    )
    assert all(word in text(plain["token_ids"]) for word in ("Counts stock.", "Count.", "nut"))
    assert [row["token_ids"] for row in others] == [plain["token_ids"]] * 2
    assert paths(others[0]) == ["system", *(f"messages[{i}]" for i in range(4))]


def test_a_reply_of_weight_0_is_left_out_of_the_mask(run):
    chat = [TALK[0], say("assistant", "Wrong", weight=0), TALK[0], TALK[1] | {"weight": 1}]
    shared = [SHAREGPT[0], SHAREGPT[1] | {"weight": 0.0}, *SHAREGPT]
    batch = {"url": "/v1/chat/completions", "body": {"messages": chat}}
    for row in table(run([chat, {"system": "Count.", "conversations": shared}, batch])):
        learnt = itertools.compress(row["token_ids"], row["assistant_tokens_mask"])
        assert text(learnt) == "Yo<|im_end|>"


def test_other_trainers_marks_are_weights_and_a_mask_that_they_empty_says_so(run):
    marks = [{"training": False}, {"train": False}, {"step_loss_mask": 0}, {"training": True}]
    *empty, whole = table(run([[TALK[0], TALK[1] | mark] for mark in marks]))
    for row in empty:
        assert not any(row["assistant_tokens_mask"])
        assert row["warnings"].startswith("mask_empty")
    assert (sum(whole["assistant_tokens_mask"]), whole["warnings"]) == (3, "")


def test_a_row_that_fails_keeps_its_place_its_columns_and_their_types(run):
    causes = {
        "too long": {"messages": [say("user", "x" * 99), TALK[1]]},
        "'instruction', 'input', 'output'": {"instruction": "Hi", "input": "", "output": "Yo"},
        "conversations[1].from is 'observation'": {
            "conversations": [SHAREGPT[0], {"from": "observation", "value": "41"}]
        },
        "tools is text that is not JSON": {"messages": TALK, "tools": "[{"},
        "must be an object": 7,
        "messages[1].weight must be 0, 1": [TALK[0], TALK[1] | {"weight": 0.5}],
        "input[1] is marked as left out": {"input": [TALK[0], TALK[1] | {"weight": 0}]},
        "messages[1] is marked as left out": {
            "url": "/v1/messages",
            "body": {"messages": [TALK[0], TALK[1] | {"weight": 0}]},
        },
    }
    result = run([*causes.values(), TALK], "--max-model-len", "64")
    *failed, good = table(result)
    for cause, row in zip(causes, failed, strict=True):
        assert cause in row["error"]
        assert row["token_ids"] == []
        assert [(k, type(v)) for k, v in row.items()] == [(k, type(v)) for k, v in good.items()]
    assert (good["error"], result.exit_code) == ("", 1)
    assert result.stderr.splitlines()[-1].startswith("8 of 9 requests failed, 1 of them too long")


@pytest.mark.parametrize(("form", "lines"), [("json", 10 + 2), ("tokens", 10 + 30 + 2)])
def test_many_warnings_and_errors_are_summed_up(run, form, lines):
    result = run([[say("user", "<|im_end|>"), TALK[1]], 7] * 30, "--format", form)
    *_, warned, failed = remarks = result.stderr.splitlines()
    assert warned.startswith("warning: control_text_escaped in 30 of 60 requests, first at line 1")
    assert (failed, len(remarks)) == ("30 of 60 requests failed", lines)
    assert form != "json" or table(result)[-2]["warnings"].startswith("control_text_escaped: ")


def test_the_token_view_shows_the_mask(run):
    assert run([TALK], "--format", "tokens").stdout.endswith("│⟪Y│o│⟦<|im_end|>⟧⟫│↵\n\n")
    assert run([TALK], "--format", "ids").exit_code == 2


def test_parquet_is_named(run):
    with pytest.raises(SetupError, match="Parquet"):
        run(b"PAR1\x15\x04")


@pytest.mark.parametrize("first", [b"", b'{"messages": [\n'])
def test_lines_are_read_as_they_come_even_after_a_bad_one(first):
    read = []
    next(read_requests(io.BytesIO(first + b'{"messages": []}\n' * 1000), read.append))
    assert len(read) < 5
