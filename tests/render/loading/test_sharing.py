"""Models share a tokenizer exactly when that changes nothing."""

import dataclasses
import json

import pytest

from render_serve import Renderer
from render_serve.cli.added_models import model_specs, parse_added_model
from render_serve.cli.served_model import load_models
from render_serve.render.formats.extension import Extension
from render_serve.render.loading.model_files import load_model_files
from render_serve.render.loading.sharing import SharedTokenizers
from render_serve.render.loading.tokenizer import load_tokenizer
from render_serve.render.options import RenderOptions
from tests.support.chat_templates import TEMPLATES
from tests.support.chats import agent_request, write_model
from tests.support.data import GRANITE, SMOL, model_folder


def tokenizer_in(folder, substitute=None):
    files = load_model_files(str(folder))
    return load_tokenizer(files, RenderOptions(), substitute or Extension().make_tokenizer)


def edit(folder, change):
    layout = json.loads((folder / "tokenizer.json").read_text())
    change(layout)
    (folder / "tokenizer.json").write_text(json.dumps(layout, indent=3))


def test_the_folder_the_layout_and_the_tokens_roles_do_not_matter(tmp_path):
    shared = SharedTokenizers()
    first = shared.share(tokenizer_in(write_model(tmp_path / "a")))
    edit(write_model(tmp_path / "b", eos_token="<|close|>"), lambda _: None)
    second = shared.share(tokenizer_in(tmp_path / "b"))
    assert second.pipeline is first.pipeline
    assert second.texts is first.texts
    assert [t.special_tokens["eos_token"] for t in (first, second)] == ["</s>", "<|close|>"]


@pytest.mark.parametrize(
    "change",
    [
        lambda layout: layout["pre_tokenizer"].update(add_prefix_space=True),
        lambda layout: layout.update(normalizer={"type": "Lowercase"}),
        lambda layout: layout.update(decoder=None),
        lambda layout: layout.update(post_processor=None),
        lambda layout: layout["added_tokens"][0].update(rstrip=True),
        lambda layout: (v := layout["model"]["vocab"]).update(a=v["b"], b=v["a"]),
    ],
)
def test_a_file_that_has_changed_in_place_is_another_tokenizer(tmp_path, change):
    shared = SharedTokenizers()
    first = shared.share(tokenizer_in(write_model(tmp_path)))
    edit(tmp_path, change)
    assert shared.share(tokenizer_in(tmp_path)).pipeline is not first.pipeline


def test_what_the_configuration_or_a_plug_in_changes_counts(tmp_path):
    def splitting(own):
        own.encode_special_tokens = True

    shared, folder = SharedTokenizers(), write_model(tmp_path / "a")
    padded = write_model(tmp_path / "b", pad_token="<new>")
    loaded = (tokenizer_in(folder), tokenizer_in(padded), tokenizer_in(folder, splitting))
    assert all(shared.share(tokenizer) is tokenizer for tokenizer in loaded)


def compare(first, *added):
    """Renders with each model in turn. Returns their renderers."""
    specs = model_specs(str(first), {"add_model": list(map(parse_added_model, added))})
    ours = [model.renderer for model in load_models(specs)]
    plain = [
        Renderer(r.files, dataclasses.replace(r.options, cache=False, encoder="tokenizers"))
        for r in ours
    ]
    for seed in range(12):
        body = agent_request(seed, ("<|close|>", "<|im_end|>"))
        for renderer, reference in zip(ours, plain, strict=True):
            got, expected = renderer.render(body), reference.render(body)
            assert (got.token_ids, got.fingerprint) == (expected.token_ids, expected.fingerprint)
    return ours


def test_models_with_one_tokenizer_share_its_encoder_but_no_cache(tmp_path):
    a, b = (write_model(tmp_path / name, TEMPLATES[name]) for name in ("able", "nine"))
    first, second = compare(a, f"{b},control-tokens=parse")
    assert first.encoder.fast is second.encoder.fast is not None
    assert first.beginnings is not second.beginnings
    assert first.matching_vllm(tokenizer_in(b)).tokenizer.pipeline is first.tokenizer.pipeline


@pytest.mark.slow
def test_real_tokenizers_in_one_process():
    smol, granite = model_folder(SMOL), model_folder(GRANITE)
    one, other, same = compare(
        smol, str(granite), f"{smol},served-model-name=b,control-tokens=parse"
    )
    assert one.encoder.fast is same.encoder.fast is not other.encoder.fast
