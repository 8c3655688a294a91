"""Changes to real model folders, each with a request whose IDs it alters."""

import json
import shutil

import pytest

from render_serve import Renderer
from tests.support.data import GRANITE, SMOL, XLM_R, model_folder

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

    def save(self):
        for name, document in self.documents.items():
            self.write(name, json.dumps(document))
        self.documents = {}

    def load(self):
        self.save()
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
