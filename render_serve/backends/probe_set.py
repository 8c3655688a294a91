"""The probes for comparing two renderers. No digest depends on them, so they may grow."""

import random
import unicodedata
from collections.abc import Iterator, Sequence

from render_serve.dialects.registry import COMPLETIONS
from render_serve.pipeline.probes import (
    AGAIN,
    ANSWER,
    ASK,
    COLD,
    FIXED_PROBES,
    OSLO,
    SYSTEM,
    WEATHER,
    Probe,
    call,
    chat,
    parts,
    text,
    turn,
)
from render_serve.protocol.rendered import Feature
from render_serve.render.loading.tokenizer import ModelTokenizer
from render_serve.render.renderer import PromptRenderer

# Pre-tokenizers disagree where one class of character meets another.
_FRAGMENTS = (
    *("word", "Word", "WORD", "s", "T", "re", "LL", "é", "ß", "я", "語", "ก", "😀"),
    *("1", "23", "4567", "'", "’", '"', ".", ",", "-", "_", "/", "<", "{", "==", "\\"),
    *(" ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n"),
)
_BARE = {"type": "function", "function": {"name": "stop"}}
_NUMBER = {"type": "number", "description": "A share.", "default": 1.0, "minimum": 1e-07}
_STRICT = {
    "type": "function",
    "function": {
        "name": "scale",
        "description": "Scales it.",
        "strict": True,
        "parameters": {"type": "object", "properties": {"by": _NUMBER}},
    },
}
_MARKERS_TRIED = 12
_WORDS_PER_PROBE = 2000
_ADDED_PER_PROBE = 400


def _mixed(seed: int) -> Probe:
    return text(f"mixed-{seed}", "".join(random.Random(seed).choices(_FRAGMENTS, k=200)))


def _calling(name: str, arguments: str) -> Probe:
    asked = turn("assistant", "", tool_calls=[call("callOsloA", arguments)])
    return chat(name, Feature.TOOL_HISTORY, ASK, asked, COLD, tools=[WEATHER])


def _thoughts(key: str) -> list[Probe]:
    # Many templates show reasoning only after the last user turn.
    feature, thought = Feature.REASONING, {key: "It is winter."}
    last = chat(f"last-{key}", feature, ASK, ANSWER | thought, add_generation_prompt=False)
    asked = turn("assistant", "", tool_calls=[OSLO], **thought)
    in_call = chat(f"{key}-in-call", feature, ASK, asked, COLD, tools=[WEATHER])
    return [last._replace(needs=Feature.PREFILL), in_call._replace(needs=Feature.TOOL_HISTORY)]


_WIDER = (
    *(_mixed(seed) for seed in (1, 2, 3)),
    text("runs", f"a{' ' * 70}b{'=' * 90}c{'9' * 20}d" + "\n" * 20 + "ha" * 40),
    chat("named", Feature.CHAT, {**ASK, "name": "sam"}),
    chat("repeated-role", Feature.CHAT, ASK, AGAIN),
    chat("empty-answer", Feature.CHAT, ASK, turn("assistant", ""), AGAIN),
    chat(
        "parts-in-every-role",
        Feature.PARTS,
        turn("system", parts("Be brief.", "Be kind.")),
        turn("user", parts("Hello.", "", "Again.")),
        turn("assistant", parts("Hi.", "Welcome.")),
        turn("user", parts("Thanks.")),
    ),
    chat("developer-first", Feature.DEVELOPER, turn("developer", "Be brief."), ASK),
    chat("developer-late", Feature.DEVELOPER, ASK, ANSWER, turn("developer", "Be kind."), AGAIN),
    chat("two-systems", Feature.LATE_SYSTEM, SYSTEM, turn("system", "Be kind."), ASK),
    chat("tools-bare", Feature.TOOLS, ASK, tools=[_BARE]),
    chat("tools-strict", Feature.TOOLS, ASK, tools=[_STRICT]),
    chat("tools-not-chosen", Feature.TOOLS, ASK, tools=[WEATHER], tool_choice="none"),
    _calling("empty-arguments", ""),
    _calling("escaped-arguments", '{ "city" : "Z\\u00fcrich\\n\\"<old>\\"" }'),
    chat(
        "named-result",
        Feature.TOOL_HISTORY,
        ASK,
        turn("assistant", "", tool_calls=[OSLO]),
        {**COLD, "name": "get_weather"},
        tools=[WEATHER],
    ),
    chat("reasoning_content", Feature.REASONING, ASK, ANSWER | {"reasoning_content": "Hm."}, AGAIN),
    *_thoughts("reasoning"),
    *_thoughts("reasoning_content"),
    chat("low-effort", Feature.TEMPLATE_KWARGS, ASK, reasoning_effort="low"),
    chat("trailing-answer", Feature.PREFILL, ASK, ANSWER),
    chat("thinking-on", Feature.TEMPLATE_KWARGS, ASK, chat_template_kwargs={"thinking": True}),
    chat("cut-right", Feature.TRUNCATION, ASK, truncate_prompt_tokens=9, truncation_side="right"),
    Probe(
        "cut-completion",
        Feature.TRUNCATION,
        COMPLETIONS.path,
        {"prompt": "one two three four five six", "truncate_prompt_tokens": 3},
    ),
)


def comparison_probes(control_tokens: Sequence[str] = ()) -> list[Probe]:
    """Those that any engine can be asked, grouped by feature. Pass the model's control tokens."""
    probes = [probe for probe in (*FIXED_PROBES, *_WIDER) if probe.feature is not None]
    if control_tokens:
        half = _MARKERS_TRIED // 2
        markers = dict.fromkeys([*control_tokens[:half], *control_tokens[-half:]])
        said = "".join(f"a{marker}b {marker} " for marker in markers)
        probes += [
            chat("own-control-text", Feature.CONTROL_TEXT, turn("user", said)),
            # A completion has no user turn to protect: its special tokens are meant.
            Probe("own-special-tokens", Feature.COMPLETION, COMPLETIONS.path, {"prompt": said}),
        ]
    order: list[Feature | None] = list(Feature)
    return sorted(probes, key=lambda probe: order.index(probe.feature))


def probes_for(renderer: PromptRenderer) -> list[Probe]:
    """All for this model. Making them decodes the whole vocabulary."""
    added = [token for _, token in sorted(renderer.tokenizer.added_tokens.items())]
    control = [t.content for t in added if t.special or t.content in renderer.control_tokens]
    probes = comparison_probes(control)
    at = sum(probe.feature is Feature.TEXT for probe in probes)
    return [*probes[:at], *_vocabulary(renderer.tokenizer), *probes[at:]]


def _vocabulary(tokenizer: ModelTokenizer) -> Iterator[Probe]:
    """Every token on a line of its own, so that one with another ID cannot go unseen."""
    if tokenizer.backend is None:
        return
    added = tokenizer.added_tokens
    for start in range(0, tokenizer.vocab_size, _WORDS_PER_PROBE):
        ids = range(start, min(start + _WORDS_PER_PROBE, tokenizer.vocab_size))
        words = filter(_is_plain, (tokenizer.piece(i) for i in ids if i not in added))
        if lines := "\n".join(words):
            yield text(f"vocabulary-{start}", lines)
    # Letters and spaces around each show the flags that decide where it matches.
    tokens = [f"a{token.content}b {token.content} " for _, token in sorted(added.items())]
    for start in range(0, len(tokens), _ADDED_PER_PROBE):
        yield text(f"added-tokens-{start}", "".join(tokens[start : start + _ADDED_PER_PROBE]))


def _is_plain(word: str) -> bool:
    """Engines with the same vocabulary still differ on odd bytes, and on what they normalise."""
    return word.isprintable() and "\ufffd" not in word and unicodedata.is_normalized("NFKC", word)
