"""Images in conversations: their places, their tokens, and what else a render does around them."""

import base64
import functools
import hashlib
import json
import random

import pytest

from render_serve import Renderer, RenderError
from render_serve.fingerprint.differences import explain
from render_serve.protocol.errors import ContextOverflow, LimitError
from render_serve.protocol.rendered import Feature
from render_serve.render.images import reading
from tests.support.chats import answer, call, calling, codes, say
from tests.support.conversations import outcome, serve
from tests.support.data import shared
from tests.support.dialects import CHAT, MESSAGES, RESPONSES
from tests.support.family_models import ends_of
from tests.support.masks import MASKED, trained, training_chat
from tests.support.pictures import data_url, image_part, picture, user
from tests.support.replies import marker_tokens
from tests.support.vision_models import FAMILIES, vision_folder

RED, BLUE, WIDE = picture("red", (56, 56)), picture("blue", (56, 56)), picture(size=(140, 56))
PAD = "<|image_pad|>"
SHOWN = FAMILIES["qwen2_vl"].shown
# It shows a user's images, and only the text of other roles.
USERS_ONLY = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{% if p.type == 'text' %}{{ p.text }}{% elif m.role == 'user' %}" + SHOWN + "{% endif %}"
    "{% endfor %}{% endif %}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# It shows every role's images, but one call a turn. So results are put in their calls' order.
ONE_CALL = USERS_ONLY.replace("m.role == 'user'", "true").replace(
    "m.tool_calls or []", "(m.tool_calls or [])[:1]"
)
PUBLISHED = {
    "GLM-5.2": "glm4v",
    "Kimi-K2.5": "kimi_k25",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral3",
    "vllm-mistral3": "mistral3",
    "google-gemma-4-31B-it": "gemma4",
    "trl-gemma3": "gemma3",
    "trl-idefics3": "idefics3",
    "trl-llava_next": "llava",
    "trl-qwen2_5_vl": "qwen2_5_vl",
    "trl-qwen3_5_think": "qwen3_vl",
    "vllm-llama4_json": "llama4",
}


@functools.cache
def load(family="qwen2_vl", template=None, **options):
    return Renderer.from_pretrained(vision_folder(family, template=template), **options)


def published(name):
    template = shared(f"templates/{name}.jinja").read_text()
    bos, stops = ends_of(template)
    tokens = [*marker_tokens(template), *filter(None, [bos]), *stops]
    named = {"bos_token": bos, "eos_token": stops[0]}
    folder = vision_folder(PUBLISHED[name], template=template, tokens=tokens, tokenizer=named)
    return Renderer.from_pretrained(folder)


def sha(data):
    return hashlib.sha256(data).hexdigest()


def with_role(role, message, **more):
    return message | {"role": role, **more}


def bare_ids(rendered):
    ids = list(rendered.token_ids)
    for image in reversed(rendered.images):
        ids[image.start : image.end] = image.unexpanded
    return ids


def test_an_image_has_its_tokens_its_hash_and_its_path():
    renderer = load()
    out = renderer.render({"messages": [user("A", RED, "B", WIDE)]})
    shown = [SHOWN.replace(PAD, PAD * count) for count in (4, 10)]
    assert f"A{shown[0]}B{shown[1]}<|im_end|>" in out.text
    texts = [renderer.tokenizer.decode(out.token_ids[i.start : i.end]) for i in out.images]
    assert texts == [PAD * 4, PAD * 10]
    assert [i.file.digest for i in out.images] == [sha(RED), sha(WIDE)]
    assert [i.param for i in out.images] == ["messages[0].content[1]", "messages[0].content[3]"]
    assert (out.fingerprint, out.warnings) == (renderer.fingerprint.digest, ())
    assert Feature.IMAGES in out.features
    assert Feature.MEDIA not in out.features


def test_every_api_and_spelling_gives_the_same_prompt():
    renderer, url, text = load(), data_url(RED, "image/jpeg"), {"type": "text", "text": "See."}
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(RED).decode()}

    def chat(part):
        result = answer([text, part], "c")
        return CHAT, {"messages": [say("user", [part, text]), calling(call("{}", "c")), result]}

    def messages(source):
        block = {"type": "image", "source": source}
        use = {"type": "tool_use", "id": "c", "name": "stock", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "c", "content": [text, block]}
        said = [say("user", [block, text]), say("assistant", [use]), say("user", [result])]
        return MESSAGES, {"messages": said}

    item = {"type": "input_image", "image_url": url, "detail": "high"}
    items = [
        say("user", [item, text | {"type": "input_text"}]),
        {"type": "function_call", "call_id": "c", "name": "stock", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": [text, item]},
    ]
    requests = [
        chat(image_part(RED) | {"uuid": "mine"}),
        chat({"type": "image_url", "image_url": url}),
        chat({"type": "image", "url": url}),
        chat({"image_url": {"url": url.replace("data", "DATA", 1)}}),
        messages(source),
        messages({"type": "url", "url": url}),
        (RESPONSES, {"input": items}),
    ]
    outs = [renderer.render_request(*request)[0] for request in requests]
    assert all(out.token_ids == outs[0].token_ids for out in outs)
    assert all([i.file.digest for i in out.images] == [sha(RED)] * 2 for out in outs)
    assert outs[4].images[1].param == "messages[2].content[0].content[1]"
    assert outs[6].images[1].param == "input[2].output[1]"


@pytest.mark.parametrize("options", [{}, {"control_tokens": "parse"}])
@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_text_that_spells_the_placeholder_stays_text(role, options):
    renderer = load("llava", **options)
    said = with_role(role, user("<image> and <ima", "ge>"), tool_call_id="c")
    out = renderer.render({"messages": [said, user("<image>", RED, "</image>")]})
    (image,) = out.images
    assert out.token_ids.count(image.embed_id) == image.end - image.start == 576
    before = renderer.tokenizer.decode(out.token_ids[: image.start], skip_special_tokens=True)
    assert "<image> and <image>" in before
    assert before.endswith("<image>")
    assert out.escaped


def test_a_system_prompt_has_the_same_tokens_with_an_image_and_without():
    messages = [say("system", "Attachments come in <image> tags."), say("user", "Hi")]
    first = load("llava").render({"messages": messages})
    second = load("llava").render({"messages": [*messages, say("assistant", "Yes"), user(RED)]})
    assert second.token_ids[: len(first.ids)] == first.token_ids


def test_a_placeholder_from_a_kwarg_is_refused():
    renderer = load(template="{{ mood }}" + USERS_ONLY)
    with pytest.raises(RenderError, match="2 times, and the number of images is 1"):
        renderer.render({"messages": [user(RED)], "chat_template_kwargs": {"mood": PAD}})


@pytest.mark.parametrize("template", [USERS_ONLY, ONE_CALL])
@pytest.mark.parametrize("options", [{}, {"match": "vllm", "tokenizer_loader": "file"}])
def test_results_keep_their_own_images_and_stay_with_their_calls(template, options):
    calls = calling(call("{}", "a"), call("{}", "b"))
    results = [answer(user("two", WIDE)["content"], "b"), answer([image_part(RED)], "a")]
    out = load(template=template, **options).render({"messages": [user("Go"), calls, *results]})
    assert [(i.file.digest, i.end - i.start) for i in out.images] == [
        (sha(WIDE), 10),
        (sha(RED), 4),
    ]
    assert out.text.rindex("<|im_start|>tool") < out.text.rindex("<|im_start|>user")
    assert out.text.rindex("<|im_start|>user") < out.text.index(PAD)
    assert "image_moved" in codes(out)


def test_an_image_in_the_instructions_moves_behind_them():
    said = [with_role("system", user("One", RED)), say("system", "Two"), user("Ask", WIDE)]
    out = load(template=USERS_ONLY).render({"messages": said})
    assert out.text.index("Two") < out.text.index(PAD) < out.text.index("Ask")
    assert [i.file.digest for i in out.images] == [sha(RED), sha(WIDE)]


def illustrated(seed):
    """A chat, the same with images, and their files. No two have the same size."""
    rng, body, files = random.Random(seed), training_chat(seed, odd=False), []
    messages = []
    for message in body["messages"]:
        if message["role"] in ("user", "tool") and rng.random() < 0.6:
            parts = [message["content"]]
            for n in range(rng.choice([1, 1, 2])):
                data = picture(size=(56 + 28 * (len(files) + n), 56))
                parts.insert(rng.choice([0, len(parts)]), data)
            files += [part for part in parts if isinstance(part, bytes)]
            message = message | {"content": user(*parts)["content"]}
        messages.append(message)
    return body, body | {"messages": messages}, files


def check_histories(renderer, seeds):
    decode, processor = renderer.tokenizer.decode, renderer.image_processor
    for seed in seeds:
        plain, body, files = illustrated(seed)
        out = renderer.render(body | MASKED)
        assert [image.file.digest for image in out.images] == [*map(sha, files)], seed
        bare = out.text
        for image in reversed(out.images):
            text = processor.expand(image.file.width, image.file.height)
            assert text.strip() in decode(out.token_ids[image.start : image.end]), seed
            before, _, after = bare.rpartition(text)
            bare = before + "\0" + after
        assert decode(bare_ids(out)) == bare.replace("\0", processor.placeholder), seed
        without = renderer.render(plain | MASKED)
        assert "text_dropped" not in {*codes(out)} - {*codes(without)}, seed
        ours, theirs = ("".join(trained(each, decode)) for each in (out, without))
        assert processor.embed not in ours, seed
        assert ours == theirs or "image_moved" in codes(out), seed
        # The last reply as sampled tokens, and then a question with one more image.
        messages = body["messages"]
        end = out.message_spans[-1].end
        later = body | {"messages": [*messages, user("More", RED)]}
        kept = renderer.render(later | {"prefix_token_ids": out.token_ids[:end]})
        assert kept.kept_tokens == end, seed
        assert kept.images[:-1] == list(out.images), seed
        assert kept.images[-1].start >= end, seed


@pytest.mark.parametrize("family", ["qwen2_vl", "gemma3"])
def test_histories_keep_their_images_masks_and_prefixes(family):
    check_histories(load(family), range(6))


def test_histories_whose_images_move():
    check_histories(load(template=USERS_ONLY), range(6))


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_histories_in_published_templates(name):
    check_histories(published(name), range(40))


def test_an_image_in_a_reply_is_not_trained_on():
    said = [user("Draw"), with_role("assistant", user("Here", RED, "it is"))]
    out = load().render({"messages": said, **MASKED})
    assert trained(out, load().tokenizer.decode) == [
        "Here<|vision_start|>",
        "<|vision_end|>it is<|im_end|>",
    ]


@pytest.mark.parametrize(
    ("family", "ours", "theirs"),
    [
        ("qwen2_vl", [RED], [WIDE]),
        ("qwen2_vl", [RED, WIDE], [WIDE, RED]),  # These and the next have as many embeddings.
        ("idefics3", [picture(size=(40, 30))], [picture(size=(30, 40))]),
    ],
)
def test_a_prefix_with_another_images_tokens_is_refused(family, ours, theirs):
    renderer, reply = load(family), say("assistant", "Red")
    other = renderer.render({"messages": [user("See", *theirs), reply], **MASKED}).token_ids[:-1]
    messages = [user("See", *ours), reply, user("Why?")]
    with pytest.raises(RenderError) as caught:
        renderer.render({"messages": messages, "prefix_token_ids": other})
    assert caught.value.param == "prefix_token_ids"


@pytest.mark.parametrize(
    ("text", "fields"), [("See", {}), ("<|im_end|>", {}), ("See", {"truncation": "auto"})]
)
def test_a_kept_history_is_charged_twice_its_images_however_often_it_was_written(text, fields):
    context = 700 if fields else 9000
    renderer = Renderer.from_pretrained(vision_folder("qwen2_vl"), max_model_len=context)
    image = {"type": "input_image", "image_url": data_url(RED + bytes(200_000))}
    items = [say("user", [{"type": "input_text", "text": text}, image]), say("assistant", "")] * 32
    raw = json.dumps({"input": items[:-1], **fields}).encode()
    prepared = serve(renderer, RESPONSES, raw)
    assert prepared.trimmed == bool(fields)
    assert 2 < renderer.beginnings._used / len(raw) < 2.2


def test_like_vllm_a_results_images_follow_it_in_a_users_turn():
    def result(name, *content):
        return {"type": "tool_result", "tool_use_id": name, "content": [*content]}

    red, wide = ({"type": "image", "source": {"url": data_url(file)}} for file in (RED, WIDE))
    uses = [{"type": "tool_use", "id": name, "name": "stock", "input": {}} for name in "ab"]
    results = [result("a", {"type": "text", "text": "One"}, red), result("b", wide)]
    body = {"messages": [user("Go"), say("assistant", uses), say("user", results)]}
    calls = calling(call("{}", "a"), call("{}", "b"))
    chat = [user("Go"), calls, answer("One", "a"), user(RED), answer("", "b"), user(WIDE)]
    renderer = load(match="vllm", tokenizer_loader="file")
    (out,) = renderer.render_request(MESSAGES, body)
    assert out.text == renderer.render({"messages": chat}).text
    assert out.images[1].param == "messages[2].content[1].content[0]"
    blind = load(match="vllm", tokenizer_loader="file", media="placeholder")
    assert blind.render_request(MESSAGES, body)[0].text.count("<|im_start|>user") == 1


def test_a_later_turn_reads_only_its_new_images(monkeypatch):
    renderer, plain, rng = load("gemma3"), load("gemma3", cache=False), random.Random(0)
    read, real = [], reading.read_image
    monkeypatch.setattr(reading, "read_image", lambda *args: read.append(args[1]) or real(*args))
    messages = [say("system", "Rules. " * 1500)]
    for turn in range(14):
        messages.append(user(f"Turn {turn}", rng.choice([RED, BLUE, WIDE])))
        if edits := turn in (9, 12):  # The same tokens, and another picture.
            messages[3] = user("Turn 1", picture((turn, 0, 0), (56, 56)))
        raw = json.dumps({"messages": messages}).encode()
        alone = serve(plain, CHAT, raw)
        read.clear()
        ours = serve(renderer, CHAT, raw)
        assert outcome(ours) == outcome(alone)
        assert ours.rendered[0].images == alone.rendered[0].images
        if turn and not edits:
            assert read == [f"messages[{len(messages) - 1}].content[1]"]
        messages.append(say("assistant", "Seen."))


def test_a_history_that_is_nearly_all_images_is_not_encoded_again():
    renderer, screenshot, messages = load(), picture(size=(1400, 840)), []
    for _ in range(3):
        messages += [user(screenshot), say("assistant", "")]
        out = renderer.render({"messages": messages})
    assert out.stats.cached_tokens > out.images[1].start
    assert (
        out.token_ids
        == load(cache=False, encoder="tokenizers").render({"messages": messages}).token_ids
    )


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_cut_keeps_an_image_whole_or_not_at_all(side):
    renderer, body = load(), {"messages": [user("A", RED, "B", WIDE, "C")]}
    whole = renderer.render(body)
    for keep in range(1, len(whole.ids)):
        out = renderer.render(body | {"truncate_prompt_tokens": keep, "truncation_side": side})
        inside = [at for image in out.images for at in range(image.start, image.end)]
        assert inside == [at for at, i in enumerate(out.token_ids) if i == whole.images[0].embed_id]
        lengths = {(i.file.digest, i.end - i.start) for i in out.images}
        assert lengths <= {(sha(RED), 4), (sha(WIDE), 10)}
        assert keep - 12 < len(out.ids) <= keep
        assert (
            out.text.count("<|vision_start|>") == out.text.count("<|vision_end|>") == len(lengths)
        )


BROKEN = {"type": "image_url", "image_url": {"url": "data:image/png;base64,@@@@"}}
REMOTE = {"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}


@pytest.mark.parametrize(
    ("options", "part", "fields", "kind", "words"),
    [
        ({}, BROKEN, {}, RenderError, "base64"),
        ({}, image_part(b"no picture at all"), {}, RenderError, "format"),
        ({}, image_part(picture(size=(3000, 2))), {}, RenderError, "200 times"),
        ({}, REMOTE, {}, RenderError, "nothing is fetched"),
        ({}, {"type": "input_audio"}, {}, RenderError, "holds audio input"),
        ({"max_image_pixels": 5000}, image_part(WIDE), {}, LimitError, "--max-image-pixels"),
        ({"limit_mm_per_prompt": '{"image": 1}'}, BROKEN, {}, LimitError, "--limit-mm-per-prompt"),
        ({}, image_part(RED), {"continue_final_message": True}, RenderError, "to be continued"),
    ],
)
def test_a_refusal_names_the_part(options, part, fields, kind, words):
    body = {"messages": [user(RED), say("assistant", "Red"), say("user", ["And", part])], **fields}
    with pytest.raises(RenderError, match=words) as caught:
        load(**options).render(body)
    assert type(caught.value) is kind
    assert caught.value.param == "messages[2].content[1]"
    assert caught.value.message.startswith("messages[2].content[1]")


def test_images_past_the_context_are_refused_before_their_text_is_written():
    with pytest.raises(ContextOverflow, match=r"1152 tokens > 999 maximum.*only its images"):
        load("llava", max_model_len=1000).render({"messages": [user(RED, BLUE)]})


@pytest.mark.parametrize(
    ("folder", "options", "fields", "words"),
    [
        ({"processor": {"processor_class": "NovelProcessor"}}, {}, {}, "NovelProcessor"),
        ({"template": "{{ messages[0].content }}"}, {}, {}, "the chat template writes no"),
        ({}, {"media": "reject"}, {}, "--media reject"),
        ({}, {}, {"mm_processor_kwargs": {"max_pixels": 9}}, "a request's mm_processor_kwargs"),
    ],
)
def test_an_image_that_cannot_be_counted_is_refused_with_the_cause(
    folder, options, fields, words, caplog
):
    renderer = Renderer.from_pretrained(vision_folder("qwen2_vl", **folder), **options)
    with pytest.raises(RenderError, match=words):
        renderer.render({"messages": [user(RED)], **fields})
    assert (words in caplog.text) == bool(folder)
    assert ("images" in renderer.fingerprint.parts) == bool(fields)


def test_the_effective_settings_are_in_the_fingerprint():
    usual, smaller = load().fingerprint, {"max_pixels": 50176}
    by_flag = load(mm_processor_kwargs=json.dumps(smaller)).fingerprint
    by_file = Renderer.from_pretrained(vision_folder("qwen2_vl", image=smaller)).fingerprint
    assert by_flag.digest == by_file.digest != usual.digest
    assert [part.name for part in explain(usual, by_flag).parts] == ["images"]
    assert "--mm-processor-kwargs" in str(explain(usual, by_flag))
    assert load(max_image_pixels=5000).digest == usual.digest
    assert "--media" in str(explain(usual, load(media="placeholder").fingerprint))
