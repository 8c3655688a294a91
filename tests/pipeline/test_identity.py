import dataclasses
import json
import time

import pytest
import tokenizers

from render_serve.backends.probe_set import comparison_probes
from render_serve.fingerprint.differences import explain
from render_serve.fingerprint.manifest import hash_value
from render_serve.pipeline import identity
from render_serve.pipeline.probes import FIXED_PROBES, PROBE_DATE
from render_serve.pipeline.renderer import Renderer
from render_serve.protocol.errors import LimitError
from render_serve.protocol.flags import option
from render_serve.render.formats.extension import Extension
from render_serve.render.options import RenderOptions
from render_serve.render.templates.template import ChatTemplate
from tests.support.toy_model import STRICT, toy_renderer, toy_tokenizer

# A value other than the default for every option. A new option must be added here.
OTHER_VALUES = {
    "revision": "abc",
    "tokenizer_loader": "transformers",
    "trust_remote_code": True,
    "prompt_format": "none",
    "chat_template": STRICT,
    "default_chat_template_kwargs": {"style": 1},
    "trust_request_chat_template": True,
    "exclude_tools_when_tool_choice_none": True,
    "match": "vllm",
    "date": "2026-02-03",
    "control_tokens": "reject",
    "truncation_side": "right",
    "media": "omit",
    "mm_processor_kwargs": {"max_pixels": 50176},
    "limit_mm_per_prompt": 1,
    "max_image_pixels": 1,
    "max_model_len": 2,
    "encoder": "auto",
    "cache": False,
    "cache_size": 1024,
    "template_timeout": 99.0,
    "max_prompt_size": 1 << 20,
    "tool_call_parser": "none",
    "reasoning_parser": "none",
}
FIELDS = {field.name: field for field in dataclasses.fields(RenderOptions)}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return toy_renderer(tmp_path_factory.mktemp("plain"))


def differing(a, b):
    return [part.name for part in explain(a.fingerprint, b.fingerprint).parts]


def test_every_option_declares_whether_it_shapes_the_prompt():
    assert [n for n, field in FIELDS.items() if field.metadata.get("shapes_prompt") is None] == []
    assert OTHER_VALUES.keys() == FIELDS.keys()
    assert all(FIELDS[name].metadata["shapes_prompt"] for name in identity.COUNTED_BY_EFFECT)


def test_a_new_option_must_declare_itself_and_counts_only_when_set():
    def with_option(**declaration):
        field = ("novel", int, option(0, "", **declaration))
        return dataclasses.make_dataclass("More", [field], bases=(RenderOptions,), frozen=True)

    with pytest.raises(TypeError, match="novel does not declare shapes_prompt"):
        identity.option_facts(with_option()())
    declared = with_option(shapes_prompt=True)
    assert identity.option_facts(declared()) == identity.option_facts(RenderOptions())
    assert identity.option_facts(declared(novel=3))["novel"] == "3"


def option_cases():
    for name in OTHER_VALUES:
        # These count only by their effect, and have none here. Nor has the loader.
        is_idle = name in ("prompt_format", "mm_processor_kwargs")
        counts = FIELDS[name].metadata["shapes_prompt"] and not is_idle
        if name != "tokenizer_loader":
            yield pytest.param(name, counts, marks=[pytest.mark.slow] * (name == "match"))


@pytest.mark.parametrize(("name", "counts"), list(option_cases()))
def test_an_option_alters_the_digest_only_if_it_shapes_the_prompt(plain, tmp_path, name, counts):
    other = toy_renderer(tmp_path, **{name: OTHER_VALUES[name]})
    assert bool(differing(plain, other)) == counts


def test_a_pinned_date_leaves_the_probes_alone(plain, tmp_path):
    assert differing(plain, toy_renderer(tmp_path, date="2026-02-03")) == ["options"]


def test_the_clock_and_the_time_zone_do_not_count(plain, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "XXX-14")
        time.tzset()
        other = Renderer(plain.files, plain.options, today=lambda: PROBE_DATE.replace(year=2040))
    time.tzset()
    assert differing(plain, other) == []


def test_the_order_of_default_kwargs_does_not_count(tmp_path):
    a = toy_renderer(tmp_path, default_chat_template_kwargs={"style": 1, "documents": None})
    b = toy_renderer(tmp_path, default_chat_template_kwargs={"documents": None, "style": 1})
    assert differing(a, b) == []


def test_a_library_upgrade_counts_only_if_output_changes(plain, monkeypatch):
    monkeypatch.setattr(tokenizers, "__version__", "99.0")
    upgraded = Renderer(plain.files, plain.options)
    assert upgraded.fingerprint.info["version.tokenizers"] == "99.0"
    assert differing(plain, upgraded) == []

    render = ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *a: render(*a).replace("é", "\\u00e9"))
    assert differing(plain, Renderer(plain.files, plain.options)) == ["behaviour"]


def test_the_versions_of_the_rules_and_of_the_extension_count(plain, monkeypatch):
    monkeypatch.setattr(identity, "RULES_VERSION", identity.RULES_VERSION + 1)
    monkeypatch.setattr(Extension, "version", Extension.version + 1)
    assert differing(plain, Renderer(plain.files, plain.options)) == ["extension", "rules"]


@pytest.mark.parametrize("match", ["none", "vllm"])
def test_a_comment_counts_only_where_vllm_reads_it(plain, match):
    """This template joins turns as vLLM merges them, so that no probe shows the merging."""
    template = "{% for message in messages %}{{ message.content }}\n\n{% endfor %}"
    body = {"messages": [{"role": r, "content": r} for r in ("user", "developer")]}

    def load(source):
        options = RenderOptions(chat_template=source, match=match, encoder="tokenizers")
        object.__setattr__(options, "tokenizer_loader", "file")  # The loader is not under test.
        return Renderer(plain.files, options)

    a, b = load(template), load("{# No 'developer' role. #}" + template)
    assert (a.render(body).token_ids != b.render(body).token_ids) == (match == "vllm")
    assert differing(a, b) == (["templates"] if match == "vllm" else [])


def test_a_plug_in_is_not_taken_for_the_format_whose_name_it_has(plain, monkeypatch):
    class Recent(Extension):
        def edit(self, conversation):
            return dataclasses.replace(conversation, messages=conversation.messages[-20:])

    monkeypatch.setattr("render_serve.render.renderer.find_extension", lambda *_: Recent())
    other = Renderer(plain.files, plain.options)
    body = {"messages": [{"role": "user", "content": "Hi"}] * 21}
    assert other.render(body).token_ids != plain.render(body).token_ids
    assert differing(plain, other) == ["extension"]
    assert "install the same plug-ins" in str(explain(plain.fingerprint, other.fingerprint))


def test_what_cannot_be_pinned_down_is_incomplete(tmp_path):
    dropout = toy_tokenizer()
    dropout.model.dropout = 0.1
    noisy = STRICT + "{% if messages | length > 40 %}{{ 'ab' | random }}{% endif %}"
    reasons = {
        "splits words at random": toy_renderer(tmp_path, tokenizer=dropout),
        "'default' is random": toy_renderer(tmp_path, noisy),
        "met a limit": toy_renderer(tmp_path, max_prompt_size=500),
    }
    for reason, renderer in reasons.items():
        assert not renderer.fingerprint.matches(renderer.fingerprint)
        assert reason in renderer.fingerprint.info["incomplete"]


def test_a_limit_that_strikes_only_while_the_template_is_studied_counts(plain, monkeypatch):
    render, stalls = ChatTemplate.render, [LimitError("it took too long")]

    def stall_once(*arguments):
        if stalls:
            raise stalls.pop()
        return render(*arguments)

    monkeypatch.setattr(ChatTemplate, "render", stall_once)
    fingerprint = Renderer(plain.files, plain.options).fingerprint
    assert not fingerprint.complete
    assert "it took too long" in fingerprint.info["incomplete"]


def test_every_fixed_probe_renders(plain):
    assert list(plain.fingerprint.samples.ids) == [probe.name for probe in FIXED_PROBES]


def test_probe_names_are_unique():
    names = [probe.name for probe in comparison_probes(["<s>"])]
    assert len(set(names)) == len(names)


def test_the_fixed_probes_never_change():
    """Editing one changes every user's digest. New probes go in `wider`."""
    bodies = [[probe.name, probe.path, json.dumps(probe.body)] for probe in FIXED_PROBES]
    assert (
        hash_value([str(PROBE_DATE), bodies])
        == "8f7cafa68ad638b65ebcc80bb3a0f61e74b7f07482aeac73b44422543cca0ff1"
    )
