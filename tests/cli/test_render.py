import hashlib
import json

import pytest
from click.testing import CliRunner

from render_serve import Renderer, SetupError
from render_serve.cli.render import _abridged, command
from tests.support.chats import say, write_model
from tests.support.pictures import picture, user
from tests.support.vision_models import vision_folder

TEMPLATE = "{% for m in messages %}<|open|>{{ m.content }}{% endfor %}"


def chat(text):
    return json.dumps({"messages": [say("user", text)]}, ensure_ascii=False)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("model"), TEMPLATE)

    def run(data, *flags):
        arguments = [str(folder), "--encoder", "tokenizers", *flags]
        return CliRunner().invoke(command, arguments, input=data, catch_exceptions=False)

    return run


def texts(result):
    return [json.loads(line).get("prompt_text") for line in result.stdout.splitlines()]


def test_one_request_gives_exactly_the_prompt(run):
    result = run(chat("é\n"))
    assert (result.stdout, result.stderr, result.exit_code) == ("<|open|>é\n", "", 0)


A, B = chat("é\u2028a"), chat("b")
PRETTY = [json.dumps(json.loads(line), indent=2) for line in (A, B)]


@pytest.mark.parametrize(
    "data",
    [
        f"{A}\n{B}",
        f"\ufeff\r\n{A}\r\n \r\n\ufeff{B}\r\n\r\n",
        f"{A}\r{B}\r",
        f"{A}\r\n{B}\r\n".encode("utf-16"),
        f"{A} {B}",
        f"[{A}, {B}]",
        f"[\n{A},\n{B}\n]\n",
        "\n".join(PRETTY),
    ],
    ids=range(8),
)
def test_files_however_they_were_saved(run, data):
    result = run(data, "--format", "json")
    assert (texts(result), result.exit_code) == (["<|open|>é\u2028a", "<|open|>b"], 0)


def test_bad_lines_are_numbered_and_the_rest_go_on(run):
    lines = [b'{"messages": [', B.encode(), b"", b'{"messages": 3}', b'"\xff"', b"7", B.encode()]
    result = run(b"\n".join(lines), "--format", "ids")
    good = run(B, "--format", "ids").stdout.strip()
    assert result.stdout.splitlines() == ["null", good, "null", "null", "null", good]
    assert [line.split(":")[0] for line in result.stderr.splitlines()] == [
        *(f"line {n}" for n in (1, 4, 5, 6)),
        "4 of 6 requests failed",
    ]
    assert result.exit_code == 1


def test_a_fault_in_indented_json_is_reported_once_at_its_line(run):
    result = run(PRETTY[1].replace('"user",', '"user"'))
    assert result.stderr.startswith("line 5: not JSON")
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ([say("user", "a")], "<|open|>a"),
        ({"prompt": "a"}, "a"),
        ({"input": "a"}, "<|open|>a"),
        ({"system": "s", "messages": [say("user", "a")]}, "<|open|>s<|open|>a"),
        ({"url": "/v1/completions", "body": {"prompt": "a"}}, "a"),
    ],
)
def test_the_api_is_told_from_the_keys(run, body, text):
    assert run(json.dumps(body)).stdout == text


def test_the_token_view_sets_control_tokens_apart_and_is_safe_to_print(run):
    result = run(chat("<s>\x1b\n"), "--format", "tokens")
    assert result.stdout == "⟦<|open|>⟧│<│s│>│\\x1b│↵\n\n"
    assert "line 1: warning: control_text_escaped" in result.stderr


def test_empty_input_is_an_error(run):
    with pytest.raises(SetupError, match="no request"):
        run("\n")


def test_an_image_is_one_piece_in_a_view_and_has_its_range_in_json():
    folder, data = vision_folder("llava"), picture()
    digest, request = hashlib.sha256(data).hexdigest(), {"messages": [user("a", data, "b")]}

    def run(form):
        arguments = [str(folder), "--encoder", "tokenizers", "--format", form]
        return CliRunner().invoke(command, arguments, input=json.dumps(request)).stdout

    assert f"│a│⟦image: 576 tokens, 64x48, {digest[:12]}⟧│↵\n│b│" in run("tokens")
    line = json.loads(run("json"))
    (image,) = line["images"]
    assert (image["hash"], image["param"]) == (digest, "messages[0].content[1]")
    ids = line["token_ids"]
    assert ids[image["start"] : image["end"]] == 576 * [ids[image["start"]]]
    assert run("text").count("<image>") == 576  # Only a terminal gets it abridged.
    renderer = Renderer.from_pretrained(folder, encoder="tokenizers")
    rendered = renderer.render(request)
    assert "a<image>(576 times)\nb" in _abridged(rendered.text, renderer, rendered)
