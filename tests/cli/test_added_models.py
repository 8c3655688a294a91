import contextlib
import dataclasses
import datetime
import json

import click
import httpx
import pytest
from click.testing import CliRunner

from render_serve.api.server_options import ServerOptions
from render_serve.cli.added_models import add_model_flag, model_specs, parse_added_model
from render_serve.cli.flags import flags
from render_serve.cli.served_model import load_models
from render_serve.protocol.errors import SetupError
from render_serve.render.options import RenderOptions
from tests.support.data import GRANITE, ROOT, SMOL, model_folder
from tests.support.fake_vllm import FakeVllm
from tests.support.processes import Server
from tests.support.stock_servers import in_background

KWARGS = '{"a": [1, 2], "b": "x, cache=0 }"}'


def specs(*args, env=None):
    @click.command()
    @add_model_flag
    @flags(ServerOptions, RenderOptions)
    def command(**values):
        return model_specs("first", values)

    result = CliRunner().invoke(command, args, env=env, standalone_mode=False)
    if result.exception:
        raise result.exception
    return result.return_value


@pytest.mark.parametrize(
    ("typed", "settings"),
    [
        ("", {}),
        (
            ",max-model-len=32K, reasoning_parser=none",
            {"max_model_len": 32768, "reasoning_parser": "none"},
        ),
        (",--revision=refs/pr/1", {"revision": "refs/pr/1"}),
        (",trust-remote-code,no-cache", {"trust_remote_code": True, "cache": False}),
        (",trust_remote_code=false,cache=1", {"trust_remote_code": False, "cache": True}),
        (
            f",default-chat-template-kwargs={KWARGS},cache",
            {"default_chat_template_kwargs": json.loads(KWARGS), "cache": True},
        ),
        (",chat-template=/my files/a=b.jinja", {"chat_template": "/my files/a=b.jinja"}),
        (",chat-template={{ messages }}", {"chat_template": "{{ messages }}"}),
        (
            ',chat-template="{{ [1, 2] }}\\n",date=2026-01-31',
            {"chat_template": "{{ [1, 2] }}\n", "date": datetime.date(2026, 1, 31)},
        ),
        (",served-model-name=a,served_model_name=b/c", {"served_model_name": ("a", "b/c")}),
    ],
)
def test_settings_are_read_as_the_flags_are(typed, settings):
    assert parse_added_model(f"org/m{typed}") == ("org/m", settings)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("max-model-length=8", "try max-model-len"),
        ("port=1", "'port' is not a render flag or served-model-name: see --help"),
        ("org/other", "repeat --add-model for each model"),
        ("served-model-name=a,b", "repeat served-model-name= for each name"),
        ("chat-template=a,b", "put a value with commas"),
        ("name=a", "try served-model-name"),
        ("no-revision", "'no-revision' is not a render flag"),
        ("revision", "revision needs a value"),
        ("served-model-name=", "served-model-name needs a value"),
        ("cache=maybe", "cache: 'maybe' is not a valid boolean"),
        ("match=sglang", "match: 'sglang' is not one of"),
        ("max-model-len=big", "max-model-len: 'big' is not a token count"),
        ('default-chat-template-kwargs={"a": 1, "b"}', "is not a JSON object"),
        ("revision=a,revision=b", "revision is set twice"),
        ("cache cache-size=1", "cannot read 'cache-size=1'"),
        ("chat-template={{ [1,2] }}", "cannot read"),
    ],
)
def test_a_bad_setting_names_its_model(typed, cause):
    with pytest.raises(click.BadParameter) as caught:
        specs("--add-model", f"org/m,{typed}")
    assert caught.value.message.startswith("org/m: ")
    assert cause in caught.value.message


def test_spaces_part_the_models_of_the_variable_but_not_json():
    text = f' a,default-chat-template-kwargs={KWARGS}, no-cache\n"/my, files",revision=r  c '
    _, a, b, c = specs(env={"RENDER_SERVE_ADD_MODEL": text})
    assert (a.model, b.model, c.model) == ("a", "/my, files", "c")
    assert a.options.default_chat_template_kwargs == json.loads(KWARGS)
    assert (a.options.cache, b.options.revision) == (False, "r")


def test_each_flag_either_stays_with_its_model_or_holds_for_all():
    own = (
        "--revision r --trust-remote-code --prompt-format none --chat-template t --max-model-len 9 "
        "--default-chat-template-kwargs {} --tool-call-parser none --reasoning-parser none "
        "--mm-processor-kwargs {}"
    )
    common = (
        "--match vllm --tokenizer-loader file --date 2026-01-31 --control-tokens reject "
        "--truncation-side right --trust-request-chat-template --encoder tokenizers --no-cache "
        "--exclude-tools-when-tool-choice-none --cache-size 1 --template-timeout 1 "
        "--max-prompt-size 1 --media omit --limit-mm-per-prompt 1 --max-image-pixels 1"
    )
    args = f"{own} {common} --served-model-name one --add-model second".split()
    first, second = specs(*args)
    assert (first.names, second.names) == (("one",), ("second",))
    assert second.options == specs(*common.split())[0].options
    typed = {word[2:].removeprefix("no-").replace("-", "_") for word in args}
    assert typed >= {field.name for field in dataclasses.fields(RenderOptions)}
    page = (ROOT / "docs/models.md").read_text().splitlines()
    stay, hold = (
        next(row for row in page if end in row) for end in ("has the defaults", "inherits")
    )
    for row, given in ((stay, own), (hold + "`--cache-size", common)):
        assert all(f"`{word}" in row for word in given.split() if word.startswith("--"))


def test_a_server_that_checks_no_length_checks_none_for_any_model():
    found = specs("--max-model-len", "none", "--add-model=a", "--add-model=b,max-model-len=auto")
    assert [spec.options.max_model_len for spec in found] == ["none", "none", "auto"]


def test_a_models_own_match_sets_its_own_defaults():
    found = specs("--match", "vllm", "--add-model", "a", "--add-model", "b,match=none")
    assert [spec.options.control_tokens for spec in found] == ["parse", "parse", "escape"]


def test_the_cache_is_divided_among_the_models_without_one_of_their_own():
    added = ("a", "b,cache-size=5", "c,no-cache", "d")
    found = specs("--cache-size", "900", *(f"--add-model={model}" for model in added))
    assert [s.options.cache_size for s in found if s.options.cache] == [300, 300, 5, 300]


@pytest.mark.parametrize("added", ["first", "b,served-model-name=b,served-model-name=first"])
def test_two_models_cannot_share_a_name(added):
    with pytest.raises(SetupError, match=r"first and --add-model \w+ are both named 'first'"):
        specs("--add-model", added)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [("tool-call-parser=x", "--tool-call-parser.*Its flags follow"), ("cache", "no folder /none")],
)
def test_a_model_that_cannot_load_is_named(setting, cause):
    first, added = specs("--add-model", f"/none,served-model-name=b,{setting}")
    with pytest.raises(SetupError, match=rf"--add-model /none \(served as b\): .*{cause}"):
        load_models([first._replace(model=str(model_folder(SMOL))), added])


@pytest.mark.slow
def test_each_of_several_processes_serves_every_model(smol, granite):
    env = {"RENDER_SERVE_ADD_MODEL": f"{model_folder(GRANITE)},served-model-name=granite"}
    args = (model_folder(SMOL), "--served-model-name", "smol", "--api-server-count", 2)
    with Server(*args, env=env) as server:
        for name, renderer in [("smol", smol), ("granite", granite)] * 8:
            body = {"model": name, "messages": [{"role": "system", "content": "Hi"}]}
            reply = httpx.post(f"{server.url}/v1/chat/completions/render", json=body).json()
            assert reply["token_ids"] == renderer.render(body).token_ids
            assert reply["fingerprint"] == renderer.digest


class WithAdapter(FakeVllm):
    adapter = None

    def status(self):
        routes = super().status()
        if self.adapter:
            routes["/v1/models"]["data"].append({"id": self.adapter, "parent": self.model})
        return routes


@pytest.mark.slow
def test_a_router_takes_each_models_ids_from_one_render_service(smol, granite):
    models = (model_folder(SMOL), "--served-model-name=m")
    models += (f"--add-model={model_folder(GRANITE)},served-model-name=g",)
    small, large = WithAdapter(smol), WithAdapter(granite, model="g")
    with contextlib.ExitStack() as stack:
        flags = [f"--worker={stack.enter_context(in_background(w))}" for w in (small, large)]
        flags += [f"--render-url={stack.enter_context(Server(*models)).url}", "--health-timeout=60"]
        router = stack.enter_context(Server("router", *models, *flags, "--health-interval=3600"))
        large.adapter = "acme"
        for name, worker, own in (
            ("m", small, smol),
            ("g", large, granite),
            ("acme", large, granite),
        ):
            body = {
                "model": name,
                "messages": [{"role": "system", "content": name}],
                "max_tokens": 2,
            }
            reply = httpx.post(f"{router.url}/v1/chat/completions", json=body)
            assert reply.json()["model"] == name
            assert worker.token_requests[-1]["ids"] == own.render(body).token_ids
        assert 'remote_renders_total{result="ok"} 3.0' in httpx.get(f"{router.url}/metrics").text
