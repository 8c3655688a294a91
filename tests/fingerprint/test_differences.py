import dataclasses
import shlex

import click
import pytest

from render_serve.cli.flags import flags, gather
from render_serve.fingerprint.differences import explain, first_difference
from render_serve.fingerprint.manifest import Manifest
from render_serve.pipeline.renderer import Renderer
from render_serve.render.options import RenderOptions
from tests.support.toy_model import STRICT, toy_renderer

PARSER = flags(RenderOptions)(click.Command("render-serve"))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return toy_renderer(tmp_path_factory.mktemp("plain"))


def changed(manifest, info=(), **parts):
    return Manifest({**manifest.parts, **parts}, info={**manifest.info, **dict(info)})


@pytest.mark.parametrize(
    "options",
    [
        {"date": "2026-02-03"},
        {"control_tokens": "reject", "truncation_side": "right"},
        {"trust_request_chat_template": True},
        {"default_chat_template_kwargs": {"style": {"z": "it's $HOME", "a": [1.5, None]}}},
    ],
)
def test_the_suggested_flags_do_make_them_agree(plain, tmp_path, options):
    ours = toy_renderer(tmp_path, **options).fingerprint
    words = shlex.split(" ".join(explain(ours, plain.fingerprint).flags))
    settings = gather(RenderOptions, PARSER.make_context("", words).params)
    mended = Renderer(plain.files, dataclasses.replace(settings, encoder="tokenizers"))
    assert not ours.matches(plain.fingerprint)
    assert ours.matches(mended.fingerprint)


def test_a_flag_that_only_they_set_is_to_be_dropped(plain, tmp_path):
    theirs = toy_renderer(tmp_path, chat_template=STRICT, date="2026-02-03").fingerprint
    explanation = explain(plain.fingerprint, theirs)
    assert [part.name for part in explanation.parts] == ["templates", "options", "behaviour"]
    lines = explanation.lines(("router", "worker"))
    assert "  date: router (not set), worker 2026-02-03" in lines
    assert lines[-1] == "to agree, on worker: drop --chat-template, drop --date"


def test_equal_manifests_need_no_words(plain):
    explanation = explain(plain.fingerprint, changed(plain.fingerprint, {"model": "elsewhere"}))
    assert (explanation.equal, explanation.lines()) == (True, [])


def test_another_commit_of_one_model_suggests_the_revision(plain):
    ours = changed(plain.fingerprint, {"commit": "abc"})
    theirs = changed(ours, {"commit": "def"}, templates={"default": "0" * 64})
    assert explain(ours, theirs).flags == ("--revision abc",)


def test_drift_in_behaviour_alone_points_at_the_libraries(plain):
    behaviour = {**plain.fingerprint.parts["behaviour"], "digits": "0" * 64}
    theirs = changed(plain.fingerprint, {"version.jinja2": "9.9"}, behaviour=behaviour)
    first, second = explain(plain.fingerprint, theirs).lines()
    assert first == "behaviour differs on: digits"
    assert "jinja2" in second
    assert second.endswith("against 9.9)")


def test_long_values_are_shown_where_they_differ(plain):
    a, b = (changed(plain.fingerprint, encoding={"regex": "x" * 300 + end}) for end in "AB")
    assert [line[-2:] for line in explain(a, b).lines()[2:4]] == ["xA", "xB"]


def test_a_servers_text_cannot_break_a_line(plain):
    odd = changed(plain.fingerprint, options={"a\nb": "\x1b[2J\r"}, kwargs={"x": "not JSON"})
    for explanation in (explain(plain.fingerprint, odd), explain(odd, plain.fingerprint)):
        assert all(line.isprintable() for line in explanation.lines())


def test_the_first_differing_token_is_shown_in_its_place():
    assert first_difference([97, 98], [97, 98], chr) is None
    assert first_difference([97, 10, 98], [97, 10], chr).lines(("A", "long")) == [
        "token 2, after 'a\\n'",
        "  A:    'b'  [98]",
        "  long: (the prompt ends here)",
    ]
