import base64
import datetime
import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from render_serve import RenderError, SetupError
from render_serve.render.options import RenderOptions
from tests.support.chats import load, say, write_model
from tests.support.data import GPT2, ROOT, SMOL, model_folder

CHAT = {"messages": [say("user", "Q")]}

PYTHON_TOKENIZER = """
from transformers import PreTrainedTokenizer

class Letters(PreTrainedTokenizer):
    vocab_size = 128
    def get_vocab(self): return {chr(i): i for i in range(128)} | self.added_tokens_encoder
    def _tokenize(self, text): print("noise"); return ["_", *text]  # As SentencePiece does.
    def _convert_token_to_id(self, token): return ord(token) if len(token) == 1 else None
    def _convert_id_to_token(self, index): return chr(index)
    def convert_tokens_to_string(self, tokens): return "".join(tokens)
"""


def python(code, **env):
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=ROOT,
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_template_files_take_precedence_as_in_transformers(tmp_path):
    write_model(tmp_path)
    with pytest.raises(RenderError, match="no chat template"):
        load(tmp_path).render(CHAT)
    (tmp_path / "chat_template.json").write_text('{"chat_template": "legacy"}')
    assert load(tmp_path).render(CHAT).text == "legacy"
    write_model(tmp_path, "inline")
    assert load(tmp_path).render(CHAT).text == "inline"
    (tmp_path / "chat_template.jinja").write_text("file")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/rag.jinja").write_text("rag")
    assert {n: t.source for n, t in load(tmp_path).templates.items()} == {
        "default": "file",
        "rag": "rag",
    }


def test_an_override_may_be_text_or_a_file_from_any_editor(tmp_path):
    write_model(tmp_path, "own")
    (tmp_path / "t.jinja").write_bytes(b"\xef\xbb\xbfa\r\n{{ messages[0].content }}")
    (tmp_path / "t.json").write_text(json.dumps({"chat_template": "a\n{{ messages[0].content }}"}))
    long_text = "{#" + "x" * 5000 + "#}a\n{{ messages[0].content }}"
    for override in (tmp_path / "t.jinja", str(tmp_path / "t.json"), long_text):
        assert load(tmp_path, override).render(CHAT).text == "a\nQ"


@pytest.mark.parametrize(
    ("damage", "options", "cause"),
    [
        ({}, {"template": "templtes/mine.jinja"}, "is not a file"),
        ({}, {"template": ""}, "is not a file"),
        ({}, {"template": "{% if %}"}, "line 1"),
        ({}, {"prompt_format": "sonnet"}, "sonnet"),
        ({"tokenizer.json": "version https://git-lfs"}, {}, "cannot read .*tokenizer.json"),
        ({"tokenizer.json": None}, {}, "no tokenizer.json"),
        ({"config.json": "{"}, {}, "cannot read .*config.json"),
        ({"tokenizer_config.json": "[]"}, {}, "JSON object"),
        ({"tokenizer_config.json": '{"chat_template": 3}'}, {}, "chat_template in"),
        ({"tokenizer_config.json": '{"added_tokens_decoder": {"x": 1}}'}, {}, "declared wrongly"),
        (
            {"tokenizer_config.json": '{"added_tokens_decoder": {"900": {"content": "<new>"}}}'},
            {},
            "declared as ID 900",
        ),
    ],
)
def test_each_fault_is_one_clear_line(tmp_path, damage, options, cause):
    write_model(tmp_path, "own")
    for name, text in damage.items():
        (tmp_path / name).unlink() if text is None else (tmp_path / name).write_text(text)
    with pytest.raises(SetupError, match=cause) as caught:
        load(tmp_path, **options)
    assert "\n" not in str(caught.value)


def test_a_path_that_is_no_folder_is_not_taken_for_a_hub_name(tmp_path):
    with pytest.raises(SetupError, match="there is no folder"):
        load(tmp_path / "absent")
    with pytest.raises(SetupError, match="is a file"):
        load(write_model(tmp_path) / "config.json")


def test_tokens_declared_beside_the_tokenizer_file_are_honoured(tmp_path):
    size = load(write_model(tmp_path)).tokenizer.vocab_size
    declared = {str(size): {"content": "<new>", "special": True, "rstrip": True}}
    write_model(
        tmp_path,
        "{{ tool_token }} x{{ pad_token }}",
        added_tokens_decoder=declared,
        tool_token="<new>",
        pad_token={"content": "<pad>"},
    )
    renderer = load(tmp_path)
    assert renderer.render(CHAT).token_ids == [size, renderer.tokenizer.token_to_id("x"), size + 1]
    assert {"<new>", "<pad>"} <= renderer.control_tokens


@pytest.mark.parametrize(
    ("config", "length"),
    [
        ({}, None),
        ({"n_positions": 99}, 99),
        ({"text_config": {"max_position_embeddings": 99}}, 99),
        ({"max_position_embeddings": 100, "rope_scaling": {"type": "yarn", "factor": 4.0}}, 400),
        (
            {"max_position_embeddings": 100, "rope_scaling": {"rope_type": "llama3", "factor": 8}},
            100,
        ),
    ],
)
def test_context_length(tmp_path, config, length):
    assert (
        load(write_model(tmp_path, config=config, model_max_length=int(1e30))).max_model_len
        == length
    )


def test_an_old_folder_has_the_special_tokens_that_transformers_gives_it():
    renderer = load(model_folder(GPT2), "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}")
    assert renderer.render(CHAT).text == "<|endoftext|>|<|endoftext|>|"


def test_generation_defaults(tmp_path):
    config = {
        "temperature": 0.6,
        "top_k": 20,
        "top_p": None,
        "max_new_tokens": 9,
        "eos_token_id": [5, 6],
    }
    (write_model(tmp_path) / "generation_config.json").write_text(json.dumps(config))
    renderer = load(tmp_path)
    assert renderer.sampling_defaults == {"temperature": 0.6, "top_k": 20, "max_tokens": 9}
    assert renderer.eos_token_ids == (renderer.tokenizer.token_to_id("</s>"), 5, 6)


def test_keywords_take_what_a_user_would_pass():
    expected = RenderOptions(
        date=datetime.date(2025, 1, 2),
        max_model_len=32768,
        cache_size=1 << 20,
        default_chat_template_kwargs={"a": 1},
    )
    as_text = {
        "date": "2025-01-02",
        "max_model_len": "32K",
        "cache_size": "1MiB",
        "default_chat_template_kwargs": '{"a": 1}',
    }
    as_values = {
        "date": datetime.datetime(2025, 1, 2, 3),
        "max_model_len": 32768,
        "cache_size": 1 << 20,
        "default_chat_template_kwargs": {"a": 1},
    }
    for keywords in (as_text, as_values):
        assert RenderOptions.from_keywords({**keywords, "control_tokens": None}) == expected


@pytest.mark.parametrize(
    "keywords",
    [
        {"date": "02/01/2025"},
        {"control_tokens": "strip"},
        {"max_model_len": 0},
        {"cache": "no"},
        {"default_chat_template_kwargs": "[]"},
    ],
)
def test_a_bad_keyword_value_is_named(keywords):
    with pytest.raises(SetupError, match=next(iter(keywords))):
        RenderOptions.from_keywords(keywords)


def test_a_mistyped_keyword_gets_a_suggestion():
    with pytest.raises(TypeError, match="try 'chat_template'"):
        RenderOptions.from_keywords({"chat_templte": "x"})


def test_the_transformers_loader_differs_and_imports_nothing_heavy_here(smol):
    code = f"""
import sys
from render_serve import Renderer
renderer = Renderer.from_pretrained({str(model_folder(SMOL))!r}, tokenizer_loader="transformers")
ids = renderer.encoder.encode("a\\n\\n3").ids.tolist()
print(ids, {{"torch", "transformers"}} & set(sys.modules))
print(renderer.fingerprint.digest)
"""
    result, digest = python(code).splitlines()
    assert result == "[81, 198, 198, 35] set()"
    assert smol.encoder.encode("a\n\n3").ids.tolist() == [81, 1116, 35]
    assert digest != smol.fingerprint.digest


def test_a_tokenizer_in_python_needs_trust_and_has_no_digest(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    (tmp_path / "letters.py").write_text(PYTHON_TOKENIZER)
    config = {
        "auto_map": {"AutoTokenizer": ["letters.Letters", None]},
        "eos_token": "<end>",
        "chat_template": "{{ messages[0].content }}{{ eos_token }}",
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match="--trust-remote-code"):
        load(tmp_path)
    renderer = load(tmp_path, trust_remote_code=True)
    out = renderer.render({"messages": [say("user", "a<end>")]})
    assert out.token_ids == [*b"_a<end>", 128]
    assert renderer.tokenizer.decode(out.token_ids) == f"_{out.text}"
    assert (renderer.tokenizer.backend, out.fingerprint) == (None, None)


def test_cached_files_are_used_when_the_hub_never_answers(tmp_path):
    repository, commit = tmp_path / "models--team--tiny", "a" * 40
    write_model(repository / "snapshots" / commit, "cached")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    code = f"""
from render_serve import Renderer, SetupError
print(Renderer.from_pretrained("team/tiny").render({CHAT}).text)
try:
    Renderer.from_pretrained("not a name")
except SetupError as error:
    print(error)
"""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        lines = python(code, HF_HUB_CACHE=str(tmp_path), HF_ENDPOINT=endpoint, HF_HUB_OFFLINE="0")
    assert lines.splitlines() == [
        "cached",
        "'not a name' is neither a folder nor a hub name such as owner/model",
    ]


@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [
        (403, "GatedRepo", "is gated: accept its terms"),
        (404, "RevisionNotFound", "has no revision 'v9'"),
        (404, "RepoNotFound", "a private one needs HF_TOKEN"),
        (404, "", "answered 404: check the name, --revision"),
    ],
)
def test_a_refusal_by_the_hub_is_explained(tmp_path, status, code, advice):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

    script = """
from render_serve.render.loading.hub import SetupError, fetch
try:
    fetch("team/tiny", "v9", ["*.json"])
except SetupError as error:
    print(error)
"""
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        said = python(script, HF_HUB_CACHE=str(tmp_path), HF_ENDPOINT=endpoint, HF_HUB_OFFLINE="0")
        hub.shutdown()
    assert advice in said


def test_every_file_comes_from_a_mirror_that_cannot_list_a_commit(tmp_path):
    commit, names = "a" * 40, ["config.json", "model.safetensors", "README.md"]
    info = {"id": "team/tiny", "sha": commit, "siblings": [{"rfilename": n} for n in names]}

    class Mirror(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.rpartition("/")[2]
            body = (name if "/resolve/" in self.path else json.dumps(info)).encode()
            self.send_response(404 if "/tree/" in self.path else 200)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    script = """
from render_serve.render.loading.hub import fetch
for patterns in ["*.json"], ["*.json", "*.safetensors"]:
    print(*sorted(file.read_text() for file in fetch("team/tiny", None, patterns).iterdir()))
"""
    with HTTPServer(("127.0.0.1", 0), Mirror) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        said = python(script, HF_HUB_CACHE=str(tmp_path), HF_ENDPOINT=endpoint, HF_HUB_OFFLINE="0")
        hub.shutdown()
    assert said.splitlines() == ["config.json", "config.json model.safetensors"]
    offline = python(script, HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1")
    assert offline.splitlines() == ["config.json model.safetensors"] * 2


@pytest.mark.slow
def test_a_folder_with_only_a_sentencepiece_model(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the hinge and the bolt < / s >"] * 9),
        model_prefix=str(tmp_path / "tokenizer"),
        model_type="bpe",
        vocab_size=30,
        minloglevel=2,
    )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    own = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    renderer = load(tmp_path, "{{ messages[0].content }}{{ eos_token }}")
    out = renderer.render({"messages": [say("user", "the bolt </s>")]})
    assert out.token_ids == [*own.encode("the bolt </s>"), own.eos_id()]


@pytest.mark.slow
def test_a_folder_with_only_a_tiktoken_file(tmp_path):
    pytest.importorskip("tiktoken")
    tokens = [*(bytes([byte]) for byte in range(256)), b"hi"]
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (tmp_path / "tokenizer.model").write_text("".join(lines))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    renderer = load(tmp_path, "{{ messages[0].content }}{{ eos_token }}")
    out = renderer.render({"messages": [say("user", "hi</s>")]})
    assert out.token_ids == [256, *b"</s>", 257]


def test_a_limit_that_stops_probing_is_kept(tmp_path):
    assert load(write_model(tmp_path), "{{ messages }}").cut_short is None
    assert load(tmp_path, "{{ messages }}{{ tools }}", max_prompt_size=300).cut_short
