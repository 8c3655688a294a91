import dataclasses
import json
import re
import sys

import pytest

from render_serve.cli.main import main
from render_serve.fingerprint.manifest import Manifest
from render_serve.router.routes import router_routes
from tests.support.fake_vllm import FakeVllm
from tests.support.fake_workers import FakeWorker
from tests.support.processes import free_port
from tests.support.scripted_engine import ScriptedEngine, make_service, serving
from tests.support.stock_servers import in_background
from tests.support.toy_model import FULL, toy_renderer, write_toy_model

EDITED = FULL.replace("{{ message.content }}", "> {{ message.content }}")


@pytest.fixture
def cli(capsys, monkeypatch):
    def run(*args):
        monkeypatch.setattr(sys, "argv", ["render-serve", *map(str, args)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def renderer(tmp_path_factory):
    return toy_renderer(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def model(renderer):
    return renderer.files.folder


@pytest.fixture(scope="module")
def server(renderer):
    with serving(make_service(renderer, api_key="secret")) as url:
        yield url


@pytest.fixture
def export(cli, tmp_path):
    def write(name, *args):
        (tmp_path / name).write_text(cli("fingerprint", *args, "--json")[1])
        return tmp_path / name

    return write


def test_a_model_its_export_and_its_server_have_one_fingerprint(
    cli, export, renderer, model, server
):
    stored = export("a.json", model)
    assert Manifest.from_file(stored).samples == renderer.fingerprint.samples
    for target in (model, stored, server, server + "/v1/"):
        code, out, _ = cli("fingerprint", target, "--api-key", "secret")
        assert (code, out.split()[0]) == (0, renderer.fingerprint.digest)
        assert cli("diff", model, target, "--b-flags", "--api-key secret")[0] == 0


def test_of_several_models_one_is_found_or_chosen(cli, export, renderer, model, server, tmp_path):
    edited = toy_renderer(tmp_path / "edited", EDITED)
    models = [edited.served_as("a"), renderer.served_as("b&c", "m")]
    rows = [{"url": "w", "state": "up", "grade": "matched", "model": "b&c"}]
    service = dataclasses.replace(make_service(renderer, role="router"), models=models)
    with serving(service, [router_routes(lambda: {"workers": rows})]) as url:
        code, _, err = cli("fingerprint", url)
        assert (code, "choose with --model among a, b&c" in err) == (2, True)
        assert cli("fingerprint", url, "--model", "b&c")[1].split()[0] == renderer.digest
        assert "no base model 'x': it has a, b&c, m" in cli("fingerprint", url, "--model", "x")[2]
        assert "--model applies to a server" in cli("diff", model, model, "--model", "a")[2]
        assert cli("diff", url, url)[0] == 2
        assert cli("diff", url, url, "--model", "m")[0] == 0

        copy = write_toy_model(tmp_path / "copy", FULL)  # Found by its digest alone.
        for same in (model, export("a.json", model), server, copy):
            code, out, _ = cli("diff", same, url, "--api-key", "secret")
            assert (code, "(render-serve, b&c, " in out) == (0, True)
        code, out, _ = cli("diff", model, url, "--model", "a")
        assert (code, "probes differ" in out, "take token IDs: 0 of 0" in out) == (1, True, True)
        # The name counts for more than the digest.
        assert cli("diff", edited.files.folder, url, "--chat-template", FULL)[0] == 1


@pytest.mark.parametrize("kind", ["model", "manifest", "server"])
def test_a_changed_template_is_named_and_shown(cli, export, model, server, tmp_path, kind):
    a = {"model": model, "manifest": export("a.json", model), "server": server}[kind]
    edited = write_toy_model(tmp_path / "edited", EDITED)
    for b in (edited, export("b.json", edited)):
        code, out, _ = cli("diff", a, b, "--api-key", "secret")
        assert code == 1
        assert "\ntemplates:\n  default: A " in out
        assert "encoding" not in out
        assert "In 'one-turn', token 20, after " in out
        assert "\n  A: 'H' 'o' 'w' ' '  [" in out
        assert "\n  B: '>' ' ' 'H' 'o'  [" in out
        assert "on B: --chat-template FILE" in out


def test_flags_apply_to_both_sides_or_to_one(cli, model):
    assert cli("diff", model, model, "--date", "2026-02-03")[0] == 0
    code, out, _ = cli("diff", model, model, "--date=2026-02-03", "--a-flags=--date 2026-02-04")
    assert code == 1
    assert out.endswith("To agree, on B: --date 2026-02-04\n      or, on A: --date 2026-02-03\n")


def test_a_difference_that_no_probe_shows_still_fails(cli, model):
    code, out, _ = cli("diff", model, model, "--b-flags", "--trust-request-chat-template")
    assert code == 1
    assert "probes agree, but other requests may not" in out


def test_an_export_with_a_pinned_date_is_not_blamed_for_the_probes_date(cli, export, model):
    stored = export("a.json", model, "--date", "2026-02-03")
    out = cli("diff", stored, model, "--date", "2026-02-03", "--trust-request-chat-template")[1]
    assert "probes agree" in out


def test_an_incomplete_fingerprint_differs_even_from_itself(cli, model):
    template = FULL + "{% if style %}{{ 'ab' | random }}{% endif %}"
    code, out, _ = cli("diff", model, model, "--chat-template", template)
    assert code == 1
    assert "A: the fingerprint is incomplete and matches nothing" in out
    assert "INCOMPLETE" in cli("fingerprint", model, "--chat-template", template)[1]


def test_a_worker_without_a_tokenizer_is_compared_by_its_manifest(cli, renderer, model):
    with serving(make_service(renderer, ScriptedEngine(), tokens_only=True)) as url:
        assert cli("diff", model, url)[0] == 0
        code, out, _ = cli("diff", model, url, "--control-tokens", "parse")
    assert code == 1
    assert "control_tokens: A parse, B escape" in out
    assert "no probe was compared" in out


def test_a_worker_with_several_manifests_agrees_with_each(cli, renderer, model, tmp_path):
    edited = toy_renderer(tmp_path, EDITED).fingerprint.digest

    def worker(*more):
        engine = ScriptedEngine()
        engine.info = {"engine": {"accepted_digests": [renderer.fingerprint.digest, *more]}}
        return serving(make_service(renderer, engine, tokens_only=True))

    with worker(edited) as url, worker("f" * 64) as other:
        for folder in (model, tmp_path):
            code, out, _ = cli("diff", folder, url)
            assert (code, out.splitlines()[-1]) == (0, "B takes the IDs of A.")
        assert cli("diff", url, tmp_path)[1].endswith("A takes the IDs of B.\n")
        assert cli("diff", model, url, "--control-tokens", "parse")[0] == 1
        assert cli("diff", url, other)[0] == 1
        assert cli("fingerprint", url)[1].splitlines()[1] == f"also takes {edited}"


def test_a_context_length_is_noted_and_counts_only_for_a_cut(cli, model, server, tmp_path):
    path = tmp_path / "requests.json"
    command = ("diff", model, server, "--api-key", "secret", "--requests", path)
    path.write_text(json.dumps([{"prompt": "x"}, {"prompt": "x" * 9000}]))
    code, out, _ = cli(*command)
    assert (code, out.splitlines()[-1]) == (0, "0 of 2 requests differ. 1 could not be compared.")
    assert "context lengths" not in out

    path.write_text(json.dumps({"prompt": "x" * 200, "truncate_prompt_tokens": -1}))
    code, out, _ = cli(*command, "--max-model-len", 100)
    assert code == 1
    assert "are equal.\nThe context lengths differ: A 100, B 8192." in out


def test_every_prompt_of_a_batch_is_compared(cli, model, tmp_path):
    path = tmp_path / "requests.jsonl"
    bodies = [{"prompt": p, "truncate_prompt_tokens": 3} for p in (["x", "wxyz"], [5, 6])]
    path.write_text("\n".join(map(json.dumps, bodies)))
    out = cli("diff", model, model, "--requests", path, "--b-flags=--truncation-side right")[1]
    assert "\nline 1, prompt 2: token 0" in out
    assert out.endswith("1 of 3 requests differ.\n")


class Stock(FakeVllm):
    """Not vLLM by name, so that the advice does not need the transformers loader."""

    ids = FakeWorker.ids

    def status(self):
        return {"/v1/models": {"data": [{"id": "m", "owned_by": "someone"}]}}


def test_a_stock_engine_is_probed_and_the_advice_is_tried(cli, export, model, tmp_path):
    with in_background(Stock(toy_renderer(tmp_path, control_tokens="parse"))) as url:
        code, out, _ = cli("diff", url, model)
        assert code == 1
        assert "\ncontrol_text: 2 of 2 differ. In 'control-text', token " in out
        assert "\nThe same for: text, chat, completion, " in out
        assert out.endswith("With --control-tokens parse on B, none do.\n")
        assert cli("diff", model, url, "--control-tokens", "parse")[0] == 0
        assert "can only be probed" in cli("fingerprint", url)[2]

        # This template shows the date, and an export knows only the probes' own.
        code, out, err = cli("diff", export("a.json", model), url)
        assert code == 2
        assert "chat is not fully checked: A cannot be asked" in out
        assert "could not both be compared" in err


def test_a_stock_engines_habits_are_named(cli, smol):
    with in_background(FakeVllm(smol)) as url:
        code, out, _ = cli("diff", smol.files.folder, url, "--json")
    found = json.loads(out)
    assert (code, found["same"], found["b"]["engine"]) == (1, False, "vllm")
    routing = found["routing"]
    assert (routing["grade"], routing["takes_ids"]) == ("compatible", True)
    assert routing["habits"].keys() == {"developer", "tools", "tool_history", "control_text"}
    assert "\n  control_text: it reads control-token text" in found["report"]
    assert "\nA router would send it token IDs.\n" in found["report"]


def test_json_holds_what_differs_or_the_error(cli, renderer, model, tmp_path):
    code, out, _ = cli("diff", model, model, "--json")
    assert (code, json.loads(out)["same"]) == (0, True)
    assert json.loads(out)["a"]["fingerprint"] == renderer.fingerprint.digest

    (path := tmp_path / "requests.jsonl").write_text('{"prompt": "x"}\n{"input": "x"}')
    edited = write_toy_model(tmp_path / "edited", EDITED)
    code, out, _ = cli("diff", model, edited, "--json", "--requests", path)
    found = json.loads(out)
    assert (code, found["same"], found["parts"]) == (1, False, ["templates", "behaviour"])
    first = found["probes"]["differences"][0]
    assert (first["name"], first["feature"], first["position"]) == ("one-turn", "chat", 20)
    assert (first["a"]["pieces"][0], first["b"]["pieces"][0]) == ("H", ">")
    assert (found["requests"]["compared"], found["requests"]["differing"]) == (2, 1)

    code, out, err = cli("diff", model, tmp_path / "absent", "--json")
    assert (code, json.loads(out)["same"]) == (2, False)
    assert json.loads(out)["error"] in err


@pytest.mark.parametrize("rows", [0, 3, 4])
def test_a_router_needs_a_worker_that_takes_ids(cli, renderer, model, rows):
    passed = {"text": True, "chat": True}
    workers = [
        {"url": "http://a", "state": "down", "grade": "matched", "detail": "cannot connect"},
        {"url": "http://b", "state": "up", "grade": "mismatched", "explanation": "x\n\x1b[2J"},
        {"url": "http://c", "state": "up", "grade": "probed", "features": passed | {"chat": False}},
        {"url": "http://d", "state": "up", "grade": "compatible", "features": passed},
    ][:rows]
    service = make_service(renderer, ScriptedEngine(), role="router")
    with serving(service, [router_routes(lambda: {"workers": workers})]) as url:
        code, out, _ = cli("diff", model, url)
        listed = json.loads(cli("diff", url, model, "--json")[1])["a"]["workers"]
    assert code == (0 if rows == 4 else 1)
    assert f"Workers behind B that take token IDs: {rows // 4} of {rows}." in out
    assert [row["url"] for row in listed if not row["takes_ids"]] == re.findall(r"(\S+) is ", out)
    assert [row["takes_ids"] for row in listed] == [False, False, False, True][:rows]
    assert "\x1b" not in out


def test_requests_are_compared_and_numbered(cli, model, server, tmp_path):
    def chat(text):
        return {"messages": [{"role": "user", "content": text}]}

    anthropic = {"url": "/v1/messages", "body": {**chat("<s>"), "max_tokens": 1}}
    bodies = [chat("Hi"), chat("<|im_end|>"), {"prompt": "x"}, {"input": "x"}, anthropic]
    lines = [*map(json.dumps, bodies), "", '{"messages": 5}']
    path = tmp_path / "requests.jsonl"
    path.write_text("\r\n".join(lines), encoding="utf-8-sig")
    command = ("diff", model, server, "--api-key", "secret", "--requests", path)
    code, out, _ = cli(*command)
    assert (code, out.splitlines()[-1]) == (0, "0 of 6 requests differ. 1 could not be compared.")
    code, out, _ = cli(*command, "--control-tokens", "parse")
    assert code == 1
    assert "\nline 2: token " in out
    assert "\nline 5: token " in out
    assert "2 of 6 requests differ" in out


def test_trouble_is_one_line_and_exit_code_2(cli, export, model, server, tmp_path):
    stored, cut, bad = export("a.json", model), tmp_path / "cut.json", tmp_path / "bad.jsonl"
    cut.write_text(stored.read_text()[:500])
    bad.write_text('{"prompt": "x"}\n{"prompt"')
    good = tmp_path / "good.json"
    good.write_text('[{"prompt": "x"}]')
    port = free_port()
    cases = {
        "cannot reach": (model, f"http://127.0.0.1:{port}"),
        "is not a URL": (model, "http://["),
        "user or password": (model, f"http://a:b@127.0.0.1:{port}"),
        "write http://": (model, f"127.0.0.1:{port}"),
        "wants a valid API key": (model, server),
        "a header cannot carry": (model, server, "--api-key", "a\nb"),
        "cut.json is damaged": (model, cut),
        "is not a render fingerprint": (model, model / "config.json"),
        "cannot read": (model, tmp_path / "absent.json"),
        "there is no folder": (model, tmp_path / "absent"),
        "--date applies to a model": (stored, server, "--date", "2026-02-03"),
        "--match applies to a model": (model, stored, "--b-flags", "--match vllm"),
        "--a-flags: No such option": (model, model, "--a-flags", "--nonsense"),
        "--a-flags: No closing quotation": (model, model, "--a-flags", "'"),
        "line 2: not JSON": (model, model, "--requests", bad),
        "is a manifest": (model, stored, "--requests", good),
    }
    for said, args in cases.items():
        code, _, err = cli("diff", *args)
        assert (code, err.count("\n")) == (2, 1), err
        assert said in err
