"""Masks beside those of transformers, of TRL's tagged templates and of `renderers`."""

import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.chats import WORDS, codes, load, say
from tests.support.data import shared
from tests.support.family_models import folder_with
from tests.support.masks import (
    MASKED,
    differences,
    header_of,
    trained,
    training_chat,
    transformers_mask,
    without_tags,
)
from tests.support.references import reference_tokenizer
from tests.support.renderers_peer import FAMILIES, Pair

pytestmark = pytest.mark.slow

_TRL = Path(os.environ.get("RENDER_SERVE_TEST_RENDERERS", "absent"), "trl/chat_templates")
TAGGED = [path for path in sorted(_TRL.glob("*.jinja")) if "endgeneration" in path.read_text()]
_REASONING_TAGS = re.compile(r"</?think>|<\|channel>thought|<channel\|>")


def equal_to_transformers(source, seeds):
    folder = folder_with(source)
    ours = load(folder, trust_request_chat_template=True, control_tokens="parse")
    theirs = reference_tokenizer(folder)
    for seed in seeds:
        body = training_chat(seed, odd=seed % 2)
        out = ours.render(body | MASKED)
        assert "generation_tags_unused" not in codes(out), seed
        assert (out.token_ids, out.assistant_tokens_mask) == transformers_mask(theirs, ours, body)
    return ours


def test_a_published_template_with_tags():
    equal_to_transformers(shared("templates/trl-qwen3_training.jinja").read_text(), range(100))


@pytest.mark.parametrize("path", TAGGED, ids=lambda path: path.stem)
def test_trls_templates_with_their_tags_and_without(path):
    ours = equal_to_transformers(source := path.read_text(), range(10))
    header = header_of(ours)
    for seed in range(10):
        body = training_chat(seed, odd=False) | MASKED
        tagged, plain = (
            ours.render(body),
            ours.render(body | {"chat_template": without_tags(source)}),
        )
        assert plain.token_ids == tagged.token_ids
        masks = plain.assistant_tokens_mask, tagged.assistant_tokens_mask
        for side, text in differences(plain.token_ids, *masks, ours.tokenizer.decode):
            rest = _REASONING_TAGS.sub("", text).strip()
            if side == "theirs":  # What follows an end token, or what the prompt already holds.
                assert rest in header or rest == ours.tokenizer.special_tokens["eos_token"], text
            else:  # Their tags go by the setting for thinking, and may skip reasoning.
                thoughts = " ".join(m.get("reasoning_content", "") for m in body["messages"])
                is_thought = WORDS.search(rest) and rest in thoughts
                assert not rest or is_thought or path.stem == "diffusion_gemma_training", text


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "gpt-oss"])
def test_renderers_differs_only_in_what_opens_a_reply(name):
    """It counts the reasoning tags that a prompt ends with as sampled, and GLM's newline as not."""
    compared = 0
    for thinking in (True, False) if FAMILIES[name].switch else (True,):
        pair = Pair(name, thinking)
        for seed in range(40):
            body = training_chat(seed, odd=False)
            messages, tools = body["messages"], body.get("tools")
            if name == "llama-3" and any(len(m.get("tool_calls", ())) > 1 for m in messages):
                continue  # It refuses them.
            ours = pair.our_render(messages, tools, **MASKED)
            theirs = pair.their_render(messages, tools, add_generation_prompt=False)
            if ours.token_ids != list(theirs.token_ids):
                continue  # It follows another revision of the template.
            compared += 1
            masks = ours.assistant_tokens_mask, map(int, theirs.sampled_mask)
            for side, text in differences(ours.token_ids, *masks, pair.decode):
                rest = _REASONING_TAGS.sub("", text) if side == "theirs" else text
                assert not rest.strip(), (seed, side, text)
    assert compared >= 5


def test_renderers_leaves_out_the_channel_of_a_harmony_answer():
    """Its prompt has other words than ours, so the texts under the masks are compared."""
    pair = Pair("gpt-oss")
    bodies = (training_chat(seed, odd=False) for seed in range(40))
    for messages in (body["messages"] for body in bodies if "tools" not in body):
        messages = [say(message["role"], message["content"]) for message in messages]
        ours = trained(pair.our_render(messages, **MASKED), pair.decode)
        out = pair.their_render(messages, add_generation_prompt=False)
        out = SimpleNamespace(token_ids=out.token_ids, assistant_tokens_mask=out.sampled_mask)
        theirs = [text.replace("<|return|>", "<|end|>") for text in trained(out, pair.decode)]
        assert ours == [f"<|channel|>final<|message|>{text}" for text in theirs]
