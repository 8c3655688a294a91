"""A message that a template writes is read back as it was, by the parser chosen for it."""

import json
import random

import pytest

from render_serve.protocol.conversation import Conversation, Message, ToolCall
from render_serve.reply.parsing.families import CALL_FORMATS
from render_serve.reply.reader import ReadOptions
from tests.support.call_samples import CALL_WRITERS, random_arguments, template_for
from tests.support.code_formats import stand_in
from tests.support.data import shared
from tests.support.invented_formats import INVENTED
from tests.support.replies import TOOLS, Model, Reply, random_split, write_model

QUESTION = Message("user", "Go on.")
CONTENT, REASONING = "Looking at {it} [now].\n\nOne < two.", "First this,\nthen that."
ENDS_OF_TURN = ["[e~[", "</s>", "<end_of_sentence>"]

# Each template's call parser and reasoning parser.
SHARED = {
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use": ("template", "template"),
    "GLM-4.6": ("glm45", "think"),
    "GLM-5.2": ("glm45", "think"),
    "Kimi-K2-Instruct": ("kimi_k2", None),
    "Kimi-K2-Thinking": ("kimi_k2", "think"),
    "Kimi-K2.5": ("kimi_k2", "think"),
    "MiniMax-M2": ("minimax_m2", "think"),
    "Mistral-Small-3.2-24B-Instruct-2506": ("mistral", None),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ("qwen3_coder", "think"),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ("hermes", None),
    "Qwen-QwQ-32B": ("hermes", "think"),
    "Qwen-Qwen2.5-7B-Instruct": ("hermes", None),
    "Qwen3-Coder": ("qwen3_coder", None),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": ("deepseek_v3", "think"),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("deepseek_v3", "think"),
    "deepseek-ai-DeepSeek-V3.1": ("deepseek_v31", "think"),
    "deepseek-ai-DeepSeek-V3.2": ("deepseek_v32", "think"),
    "deepseek-ai-DeepSeek-V4": ("deepseek_v4", "think"),
    "google-gemma-4-31B-it": ("gemma4", "gemma4"),
    "google-gemma-4-31B-it-interleaved": ("gemma4", "gemma4"),
    "ibm-granite-granite-4.0": ("hermes", None),
    "meetkai-functionary-medium-v3.2": ("template", None),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama3_json", None),
    "meta-llama-Llama-3.2-3B-Instruct": ("llama3_json", None),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral", None),
    "moonshotai-Kimi-K2": ("kimi_k2", None),
    "openai-gpt-oss-120b": ("openai", "openai_gptoss"),
    "trl-deepseekv3": ("deepseek_v3", "think"),
    "trl-glm4moe": ("glm45", "think"),
    "trl-nemotron_3_super": ("qwen3_coder", "think"),
    "trl-qwen3": ("hermes", "think"),
    "trl-qwen3_5_nothink": ("qwen3_coder", "think"),
    "trl-qwen3_5_think": ("qwen3_coder", "think"),
    "trl-qwen3_instruct_2507": ("hermes", None),
    "trl-qwen3_training": ("hermes", "think"),
    "vllm-deepseekr1": ("deepseek_v3", "think"),
    "vllm-llama4_json": ("llama3_json", None),
    "vllm-llama4_pythonic": ("pythonic", None),
    "vllm-minimax_m1": ("minimax", None),
    "vllm-mistral3": ("mistral", None),
}
IN_CODE = {
    "harmony": ("openai", "openai_gptoss"),
    "deepseek_v32": ("deepseek_v32", "think"),
    "deepseek_v4": ("deepseek_v4", "think"),
    "inkling": ("inkling", "inkling"),
}
ONE_CALL = ("meta-llama", "openai-gpt-oss")


def written(model, message):
    """The prompt's IDs, and those that the model would generate to say `message`."""

    def render(*messages, **options):
        conversation = Conversation(messages=messages, tools=TOOLS, thinking=True, **options)
        return model.renderer.render_prompt(conversation)

    rendered = render(QUESTION, message, add_generation_prompt=False)
    if any(notice.code == "text_split_from_calls" for notice in rendered.warnings):
        return written(model, message._replace(content=""))  # It took two turns.
    prompt, whole = render(QUESTION).ids, rendered.ids
    pairs = enumerate(zip(prompt, whole, strict=False))
    start = next((at for at, (a, b) in pairs if a != b), len(prompt))
    header_end = model.renderer.tokenizer.token_to_id("<|header_end|>")
    if header_end in whole[start:]:  # Llama 4 spaces a finished turn's header differently.
        start += whole[start:].tolist().index(header_end) + 1
    return whole[:start], whole[start:].tolist()


def random_message(rng, most_calls, make_arguments=random_arguments):
    names = rng.choices(["find", "find_json"], k=rng.randint(0, most_calls))
    calls = tuple(
        ToolCall(f"functions.{name}:{index}", name, json.dumps(make_arguments(rng)))
        for index, name in enumerate(names)
    )
    content = CONTENT if not calls or rng.random() < 0.5 else ""
    return Message("assistant", content, calls, REASONING if rng.random() < 0.5 else None)


def check_round_trip(model, message, rng):
    prompt, output = written(model, message)
    text, options = model.renderer.tokenizer.decode(output), ReadOptions(tools=TOOLS)
    reply = model.read([output], options, prompt)
    # Many templates leave out the reasoning, or the content beside a call.
    expected = Reply(
        CONTENT if CONTENT in text else "",
        REASONING if REASONING in text else "",
        tuple((call.name, json.loads(call.arguments)) for call in message.tool_calls),
    )
    assert reply._replace(content=reply.content.strip()).parsed() == expected, text
    assert model.read([[token] for token in output], options, prompt) == reply
    assert model.read(random_split(output, rng), options, prompt, resume=True) == reply


def test_every_format_has_a_sample():
    assert {*CALL_WRITERS, *(calls for calls, _ in IN_CODE.values())} == set(CALL_FORMATS)


@pytest.mark.parametrize("name", IN_CODE)
def test_prompt_formats_in_code_pass_the_proof(name):
    replies = stand_in(name).format
    assert (replies.tool_call_parser, replies.reasoning_parser) == IN_CODE[name]
    assert replies.faults == ()


@pytest.mark.parametrize("family", CALL_WRITERS)
def test_our_own_templates(family, tmp_path):
    model = Model(write_model(tmp_path, template_for(family)))
    assert (model.format.tool_call_parser, model.format.reasoning_parser) == (family, "think")
    assert model.format.faults == ()
    rng = random.Random(family)
    for _ in range(25):
        check_round_trip(model, random_message(rng, 3), rng)


def _without_escapes(rng):
    """For a template that puts every value between quotes and escapes nothing."""
    values = {"text": "a b", "count": 7, "flag": True, "tags": ["x", None], "more": {"k": 1.5}}
    return {key: values[key] for key in rng.sample(sorted(values), 3)}


@pytest.mark.parametrize("name", SHARED)
def test_real_templates(name, tmp_path):
    template = shared(f"templates/{name}.jinja").read_text()
    added = ["<think>", "</think>"] if "think>" in template else []
    model = Model(write_model(tmp_path, template, ENDS_OF_TURN, added))
    assert (model.format.tool_call_parser, model.format.reasoning_parser) == SHARED[name]
    kinds = [fault.partition(",")[0] for fault in model.format.faults]
    assert kinds == (["A call with quotes and markup in a string"] if "pythonic" in name else [])
    rng = random.Random(name)
    for _ in range(8):
        make_arguments = _without_escapes if "pythonic" in name else random_arguments
        message = random_message(rng, 1 if name.startswith(ONE_CALL) else 3, make_arguments)
        if "gpt-oss" in name and message.tool_calls:
            message = message._replace(content="")  # The template would write it as analysis.
        check_round_trip(model, message, rng)


@pytest.mark.parametrize("name", INVENTED)
def test_invented_templates(name, tmp_path):
    model = Model(write_model(tmp_path, INVENTED[name].template))
    assert (model.format.tool_call_parser, model.format.faults) == ("template", ())
    rng = random.Random(name)
    for _ in range(12):
        check_round_trip(model, random_message(rng, 3), rng)


def test_the_other_real_templates_pass_the_proof(tmp_path):
    failed = {}
    for path in sorted(shared("templates").glob("*.jinja")):
        if path.stem not in SHARED:  # Those are checked above.
            failed[path.stem] = Model(write_model(tmp_path, path.read_text())).format.faults
    assert len(failed) > 10
    assert {name: faults for name, faults in failed.items() if faults} == {}


@pytest.mark.parametrize(
    ("name", "parsers"),
    [
        ("ibm-granite-granite-3.3-2B-Instruct", ("granite", "think_response")),
        ("HuggingFaceTB-SmolLM3-3B", (None, "think")),
        ("CohereForAI-c4ai-command-r-plus-tool_use", ("template", None)),
        ("vllm-phi4_mini", ("phi4_mini_json", None)),
        ("google-gemma-2-2b-it", (None, None)),
    ],
)
def test_the_choice_for_other_real_templates(name, parsers, tmp_path):
    model = Model(write_model(tmp_path, shared(f"templates/{name}.jinja").read_text()))
    assert (model.format.tool_call_parser, model.format.reasoning_parser) == parsers
