"""Changes to real model folders: those that can alter an ID alter the digest, and no others do."""

import datetime
import functools
import json
import shutil

import pytest

from render_serve import Renderer
from render_serve.fingerprint.differences import explain
from tests.support.data import GRANITE, SMOL, XLM_R, model_folder
from tests.support.dialects import CHAT, COMPLETIONS, body_ids

DAY = datetime.date(2026, 1, 2)
TOOL = {"type": "function", "function": {"name": "f", "description": "F", "parameters": {}}}
TOKENIZER, CONFIG = "tokenizer.json", "tokenizer_config.json"


class Copy:
    """A model folder to edit."""

    def __init__(self, name, folder):
        self.folder, self.options, self.documents = folder, {}, {}
        folder.mkdir()
        for path in model_folder(name).glob("*.json"):
            shutil.copyfile(path, folder / path.name)

    def __getitem__(self, name):
        if name not in self.documents:
            self.documents[name] = json.loads((self.folder / name).read_bytes())
        return self.documents[name]

    @property
    def model(self):
        return self[TOKENIZER]["model"]

    @property
    def template(self):
        return self[CONFIG]["chat_template"]

    def write(self, name, text):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_bytes(text.encode())

    def load(self):
        for name, document in self.documents.items():
            self.write(name, json.dumps(document))
        self.documents = {}
        return Renderer.from_pretrained(self.folder, encoder="tokenizers", **self.options)


def option(**values):
    return lambda m: m.options.update(values)


def pipeline(**components):
    return lambda m: m[TOKENIZER].update(components)


def config(**values):
    return lambda m: m[CONFIG].update(values)


def template(old, new):
    def edit(m):
        assert old in m.template
        m[CONFIG]["chat_template"] = m.template.replace(old, new)

    return edit


def before_template(text):
    return lambda m: m[CONFIG].update(chat_template=text + m.template)


def added_token(content, **flags):
    def edit(m):
        for entry in (*m[TOKENIZER]["added_tokens"], *m[CONFIG]["added_tokens_decoder"].values()):
            if entry["content"] == content:
                entry.update(flags)

    return edit


def both(*edits):
    return lambda m: [edit(m) for edit in edits]


def swap_ids(m):
    vocab = m.model["vocab"]
    vocab["Ġvolcano"], vocab["Ġpenguin"] = vocab["Ġpenguin"], vocab["Ġvolcano"]


def drop_merge(m):
    m.model["merges"] = [p for p in m.model["merges"] if "".join(p).replace(" ", "") != "Ġvolcano"]


def promote_merge(m):
    merges = m.model["merges"]
    at = next(i for i, pair in enumerate(merges) if pair in ("l c", ["l", "c"], "c a", ["c", "a"]))
    merges.insert(0, merges.pop(at))


def new_token(m):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    m[TOKENIZER]["added_tokens"].append({"id": 49152, "content": "<zap>", **flags})


def pre_tokenizer(index, **settings):
    return lambda m: m[TOKENIZER]["pre_tokenizer"]["pretokenizers"][index].update(settings)


def wrapped(token, token_id):
    def item(kind, name):
        return {kind: {"id": name, "type_id": 0}}

    processor = {
        "type": "TemplateProcessing",
        "single": [item("SpecialToken", token), item("Sequence", "A")],
        "pair": [item("Sequence", "A"), item("Sequence", "B")],
        "special_tokens": {token: {"id": token, "ids": [token_id], "tokens": [token]}},
    }
    return pipeline(post_processor=processor)


def named_templates(tool_use):
    def edit(m):
        sources = {"default": m.template, "tool_use": tool_use + m.template}
        m[CONFIG]["chat_template"] = [{"name": k, "template": v} for k, v in sources.items()]

    return edit


def template_file(text=""):
    return lambda m: m.write("chat_template.jinja", text + m.template)


def lower_score(m):
    next(entry for entry in m.model["vocab"] if entry[0] == "▁Zanzibar")[1] = -99.0


def say(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


def text(prompt):
    return {"prompt": prompt}


def case(name, part, edit, witness, model=SMOL, start=None):
    marks = [pytest.mark.slow] if model == XLM_R else []
    return pytest.param(model, start, edit, part, witness, id=name, marks=marks)


HI = say("Hi")
SHOWS_STYLE = before_template("{{ style | default('') | tojson }}{{ pad_token }}")
REPLACE = {"type": "Replace", "pattern": {"String": "zq"}, "content": "z"}

# Each comes with a request whose IDs it changes, and the part that must notice. Most are out of
# the probes' reach on purpose.
REAL = [
    case("two IDs swapped", "vocabulary", swap_ids, text(" volcano")),
    case("a new added token", "vocabulary", new_token, text("<zap>")),
    case(
        "a token added in the config only",
        "vocabulary",
        lambda m: m[CONFIG]["added_tokens_decoder"].update({"49152": {"content": "<zap>"}}),
        text("<zap>"),
    ),
    case("a merge removed", "encoding", drop_merge, text(" volcano")),
    case("a merge reordered", "encoding", promote_merge, text(" volcano vacation because")),
    case(
        "ignore_merges",
        "encoding",
        lambda m: m.model.update(ignore_merges=True),
        text(" volcano"),
        start=drop_merge,
    ),
    case("unk_token", "encoding", lambda m: m.model.update(unk_token="<repo_name>"), text("\x04")),
    case("NFC", "encoding", pipeline(normalizer={"type": "NFC"}), text("e\u0301")),
    case("a rare replacement", "encoding", pipeline(normalizer=REPLACE), text("zq")),
    case("digit runs", "encoding", pre_tokenizer(0, type="Punctuation"), text("a\n\n3")),
    case("prefix space", "encoding", pre_tokenizer(1, add_prefix_space=True), text("a")),
    case("no regex", "encoding", pre_tokenizer(1, use_regex=False), text("a\n\nb")),
    case("a BOS", "encoding", wrapped("<|im_start|>", 1), text("a")),
    case(
        "another BOS", "encoding", wrapped("<|endoftext|>", 0), text("a"), start=wrapped("<s>", 1)
    ),
    case("lstrip", "encoding", added_token("<gh_stars>", lstrip=True), text("a <gh_stars>")),
    case("rstrip", "encoding", added_token("<gh_stars>", rstrip=True), text("<gh_stars> a")),
    case(
        "single_word", "encoding", added_token("<gh_stars>", single_word=True), text("a<gh_stars>")
    ),
    case(
        "normalized",
        "encoding",
        added_token("<gh_stars>", normalized=True),
        text("<GH_STARS>"),
        start=pipeline(normalizer={"type": "Lowercase"}),
    ),
    case("special", "encoding", added_token("<gh_stars>", special=False), say("<gh_stars>")),
    case("a Unigram score", "encoding", lower_score, text("Zanzibar"), XLM_R),
    case("no character map", "encoding", pipeline(normalizer=None), text("ﬁ"), XLM_R),
    case("a word in the template", "templates", template("helpful", "careful"), HI),
    case("a space in the template", "templates", template("+ '\n' +", "+ ' \n' +"), HI),
    case(
        "a comment that eats a space",
        "templates",
        template("{# x", "{#- x"),
        HI,
        start=before_template("a {# x #}"),
    ),
    case(
        "a branch that no probe takes",
        "templates",
        before_template("{% if messages | length > 40 %}long{% endif %}"),
        {"messages": HI["messages"] * 41},
    ),
    case("a template file beside the config", "templates", template_file("x"), HI),
    case("a tool_use template", "templates", named_templates("x"), say("Hi", tools=[TOOL])),
    case("a template flag", "templates", option(chat_template="{{ messages[0].content }}"), HI),
    case("the date's format", "templates", template("%B %d", "%b %d"), HI, GRANITE),
    case("a token variable", "variables", config(pad_token="<repo_name>"), HI, start=SHOWS_STYLE),
    case(
        "a default kwarg",
        "kwargs",
        option(default_chat_template_kwargs={"controls": {"length": "short"}}),
        HI,
        GRANITE,
    ),
    case(
        "key order inside a default kwarg",
        "kwargs",
        option(default_chat_template_kwargs={"style": {"b": 1, "a": 2}}),
        HI,
        start=both(SHOWS_STYLE, option(default_chat_template_kwargs={"style": {"a": 2, "b": 1}})),
    ),
    case("a pinned date", "options", option(date="2020-02-02"), HI, GRANITE),
    case("control tokens parsed", "options", option(control_tokens="parse"), say("<|im_end|>")),
    case(
        "the truncation side",
        "options",
        option(truncation_side="right"),
        say("Hi", truncate_prompt_tokens=3),
    ),
    case(
        "tools left out when not chosen",
        "options",
        option(exclude_tools_when_tool_choice_none=True),
        say("Hi", tools=[TOOL], tool_choice="none"),
        GRANITE,
    ),
]


def reformat(m):
    def backwards(pairs):
        return dict(reversed(pairs))

    for name in (TOKENIZER, CONFIG):
        document = json.loads((m.folder / name).read_bytes(), object_pairs_hook=backwards)
        m.write(name, json.dumps(document, indent=3, ensure_ascii=False))


def other_merge_form(m):
    merges = m.model["merges"]
    m.model["merges"] = [p.split(" ") if isinstance(p, str) else " ".join(p) for p in merges]


def nest_pre_tokenizer(m):
    m[TOKENIZER]["pre_tokenizer"] = {
        "type": "Sequence",
        "pretokenizers": [m[TOKENIZER]["pre_tokenizer"]],
    }


def without_inline_template(m):
    del m[CONFIG]["chat_template"]


CUT = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
OFFSETS = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}

COSMETIC = {
    "another folder": lambda m: None,
    "JSON layout and key order": reformat,
    "the form of merges": other_merge_form,
    "a nested sequence": nest_pre_tokenizer,
    "an empty normalizer": pipeline(normalizer={"type": "Sequence", "normalizers": []}),
    "offset settings": both(pipeline(post_processor=OFFSETS), pre_tokenizer(1, trim_offsets=False)),
    "an empty prefix": lambda m: m.model.update(continuing_subword_prefix="", dropout=0.0),
    "stored truncation": pipeline(truncation=CUT),
    "a token written as an object": config(eos_token={"content": "<|im_end|>"}),
    "the template in a Jinja file": both(template_file(), without_inline_template),
    "the template as a named list": lambda m: m[CONFIG].update(
        chat_template=[{"name": "default", "template": m.template}]
    ),
    "the template as a flag": lambda m: m.options.update(chat_template=m.template),
    "a comment": before_template("{# Reviewed in May. #}\n"),
    "spacing inside tags": template("{% endif %}", "{%   endif\n%}"),
    "another kind of quote": template("'role'", '"role"'),
    "the context length": both(
        config(model_max_length=64), lambda m: m["config.json"].update(max_position_embeddings=64)
    ),
    "sampling defaults": lambda m: m["generation_config.json"].update(temperature=0.1),
}


@functools.cache
def original(name):
    return Renderer.from_pretrained(model_folder(name), encoder="tokenizers")


def ids(renderer, body):
    return body_ids(renderer, COMPLETIONS if "prompt" in body else CHAT, body, DAY)


@pytest.mark.parametrize(("model", "start", "edit", "part", "witness"), REAL)
def test_a_change_that_alters_ids_alters_the_digest(tmp_path, model, start, edit, part, witness):
    copy, before = Copy(model, tmp_path / "model"), original(model)
    if start is not None:
        start(copy)
        before = copy.load()
    edit(copy)
    after = copy.load()
    assert ids(after, witness) != ids(before, witness)
    assert after.fingerprint.digest != before.fingerprint.digest
    assert part in [found.name for found in explain(before.fingerprint, after.fingerprint).parts]


@pytest.mark.parametrize("name", COSMETIC)
def test_a_cosmetic_change_leaves_the_digest_alone(tmp_path, name):
    copy = Copy(SMOL, tmp_path / "model")
    COSMETIC[name](copy)
    explanation = explain(original(SMOL).fingerprint, copy.load().fingerprint)
    assert explanation.equal, str(explanation)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "same"), [(GRANITE, True), (SMOL, False)])
def test_the_loader_counts_only_by_what_it_loads(model, same):
    other = Renderer.from_pretrained(model_folder(model), tokenizer_loader="transformers")
    explanation = explain(original(model).fingerprint, other.fingerprint)
    assert explanation.equal == same
    assert explanation.flags == (() if same else ("--tokenizer-loader file",))
    assert (ids(other, text("a\n\n3")) == ids(original(model), text("a\n\n3"))) == same
