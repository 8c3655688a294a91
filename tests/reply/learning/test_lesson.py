"""What is derived from a template, before any parser is made of it."""

from functools import partial

import pytest

from render_serve.render.loading.model_files import load_model_files
from render_serve.render.options import RenderOptions
from render_serve.render.renderer import PromptRenderer
from render_serve.reply.learning.lesson import learn
from render_serve.reply.learning.markup import Markup, after
from render_serve.reply.learning.probes import ANSWER
from render_serve.reply.parsing.families import CALL_FORMATS
from render_serve.reply.parsing.syntax import CallSyntax, Literals, ReasoningFormat
from tests.support.data import shared
from tests.support.invented_formats import INVENTED, TEXT, chat, each, pairs, thought
from tests.support.replies import write_model

CALL = "<go>{{ c.name }} {{ c.arguments | tojson }}</go>"
SYNTAX = CallSyntax("<go>$name $arguments</go>")


@pytest.fixture
def lesson_of(tmp_path):
    def lesson_of(template, stops=("<|eos|>",)):
        files = load_model_files(str(write_model(tmp_path, template)), None)
        renderer = PromptRenderer(files, RenderOptions(encoder="tokenizers"))
        tokens = {token.content for token in renderer.tokenizer.added_tokens.values()}
        return learn(partial(renderer.render_prompt, check_length=False), template, tokens, stops)

    return lesson_of


@pytest.mark.parametrize("name", INVENTED)
def test_invented_formats(lesson_of, name):
    lesson = lesson_of(INVENTED[name].template)
    assert (lesson.calls, lesson.reasoning) == INVENTED[name][1:]
    assert lesson.several_calls


@pytest.mark.parametrize(
    ("template", "family"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", "hermes"),
        ("Qwen3-Coder", "qwen3_coder"),
        ("GLM-4.6", "glm45"),
        ("Kimi-K2.5", "kimi_k2"),
        ("google-gemma-4-31B-it", "gemma4"),
        ("deepseek-ai-DeepSeek-V3.1", "deepseek_v31"),
        ("vllm-deepseekr1", "deepseek_v3"),
        ("vllm-minimax_m1", "minimax"),
        ("vllm-llama4_pythonic", "pythonic"),
    ],
)
def test_a_real_template_teaches_its_familys_syntax_to_the_character(lesson_of, template, family):
    source = shared(f"templates/{template}.jinja").read_text()
    lesson = lesson_of(source, ("<|eos|>", "<|tool_response>"))
    assert lesson.calls == CALL_FORMATS[family].syntax


def test_a_prompt_that_has_more_than_history_does(lesson_of):
    template = chat(TEXT + each(CALL)).replace(
        "{% if add_generation_prompt %}", "{% if add_generation_prompt %}<|note|>Be brief.<|eos|>"
    )
    assert lesson_of(template).calls == SYNTAX


def test_the_end_of_a_turn_is_no_part_of_the_syntax(lesson_of):
    unknown_end = chat(TEXT + each(CALL)).replace("<|eos|>", "<|done|>")
    assert lesson_of(unknown_end).calls == SYNTAX
    own_end = chat(TEXT + each(CALL, end="<|wait|>"))
    assert lesson_of(own_end).calls == SYNTAX._replace(end="<|wait|>")
    assert lesson_of(own_end, ("<|eos|>", "<|wait|>")).calls == SYNTAX


def test_whitespace_is_kept_unless_an_answer_has_it_too(lesson_of):
    reply = "<hm>{{ m.reasoning or '' }}</hm>\n" + TEXT + each(CALL, "\n\n", " ", "\n")
    assert lesson_of(chat(reply)).calls == SYNTAX._replace(begin="\n\n", between=" ", end="\n")


def test_whitespace_that_comes_and_goes_with_a_key(lesson_of):
    call = "<go {{ c.name }}>" + pairs("\n<k>{{ k }}</k><v>{{ v }}</v>") + "</go>"
    syntax = lesson_of(chat(TEXT + each(call))).calls
    assert (syntax.form, syntax.arguments.key) == ("<go $name>$arguments</go>", "\n<k>")


def test_a_name_that_stands_only_in_the_id(lesson_of):
    lesson = lesson_of(chat(TEXT + each(CALL.replace("c.name", "t.id"))))
    assert lesson.calls == CallSyntax("<go>functions.$name:$index $arguments</go>")


def test_one_call_a_turn(lesson_of):
    refusal = "{% if m.tool_calls | length > 1 %}{{ raise_exception('One!') }}{% endif %}"
    lesson = lesson_of(chat(refusal + TEXT + each(CALL)))
    assert (lesson.calls, lesson.several_calls) == (SYNTAX, False)


def test_reasoning_that_is_shown_only_beside_a_call(lesson_of):
    lesson = lesson_of(chat(TEXT + each(CALL, thought("<|hm|>", "<|aha|>"))))
    assert (lesson.calls, lesson.reasoning) == (SYNTAX, ReasoningFormat("<|hm|>", "<|aha|>"))


def test_reasoning_that_is_a_message_of_its_own(lesson_of):
    reply = thought("<|hm|>", "<|over|><|turn|>assistant\n") + "<|say|>" + TEXT
    expected = ReasoningFormat("<|hm|>", "<|over|><|turn|>assistant", "<|say|>")
    assert lesson_of(chat(reply)).reasoning == expected


def test_the_space_that_leads_a_messages_header_is_kept(lesson_of):
    again = "<|over|><|turn|>assistant"
    answer = "{% if m.content %} for=user<|say|>" + TEXT + "{% endif %}"
    call = " for={{ c.name }}<|say|>{{ c.arguments | tojson }}"
    template = chat(thought(" for=me<|say|>", again) + answer + each(call, between=again))
    lesson = lesson_of(template.replace("{{ '\\n' }}", ""))
    assert lesson.reasoning == ReasoningFormat(" for=me<|say|>", again, " for=user<|say|>")
    assert lesson.calls == CallSyntax("for=$name<|say|>$arguments", None, " ", again + " ")


def test_reasoning_that_the_prompt_opens_and_history_drops(lesson_of):
    dropped = "{{ (m.content or '').split('</muse>')[-1] }}"
    assert lesson_of(chat(dropped, "<muse>\n")).reasoning == ReasoningFormat("<muse>", "</muse>")
    assert lesson_of(chat(TEXT, "<muse>\n")).reasoning is None


@pytest.mark.parametrize(
    ("history", "prompt"),
    [
        ("<muse>{{ m.reasoning or '' }}</muse>", "<muse></muse>"),
        ("{{ m.reasoning or '' }}</muse>", "<muse>"),
        ("{{ '<muse>' + m.reasoning if m.reasoning }}</muse>", "<muse>\n"),
    ],
)
def test_history_and_the_prompt_differ_on_empty_reasoning(lesson_of, history, prompt):
    lesson = lesson_of(chat(history + TEXT + each(CALL), prompt))
    assert (lesson.calls, lesson.reasoning) == (SYNTAX, ReasoningFormat("<muse>", "</muse>"))
    _, written = lesson.frame.exchange(lesson.probes.answer, has_calls=False)
    assert written == ("" if "/" in prompt else "</muse>") + ANSWER


def test_another_familys_stop_token_may_stand_between_calls(lesson_of):
    lesson = lesson_of(chat(TEXT + each(CALL, between="<|eom|>")), ("<|eos|>", "<|eom|>"))
    assert (lesson.calls.between, lesson.frame.stops) == ("<|eom|>", ("<|eos|>",))


def test_a_template_that_forgets_the_quotes_of_literals(lesson_of):
    call = "<go>{{ c.name }}(" + pairs("{{ k }}={{ v }}", ", ") + ")</go>"
    assert lesson_of(chat(TEXT + each(call))).calls.arguments == Literals("()", "=", ", ", '"')


def test_comparison_never_cuts_a_marker_or_a_word():
    markup = Markup(["]~go["])
    assert markup.shared_start("</call></calls>", "</call></call>") == "</call>"
    assert markup.shared_end("</a>\n<b x=", "</ba>\n<b x=") == "\n<b x="
    assert markup.shared_start("]~go[", "]~go!") == ""
    assert markup.shared_start("call one", "call only") == "call "
    assert (after("<a>\n<b>", " <a><b> c"), after("<a>", "<b>")) == (" c", None)
