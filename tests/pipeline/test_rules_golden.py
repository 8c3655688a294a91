"""Output must not change unless a version in the fingerprint does.

After raising `RULES_VERSION`, `VLLM_RULES_VERSION` or an extension's `version`, or changing the
requests or templates that are used here, record the new cases:
    python -m tests.pipeline.test_rules_golden
That never replaces what was recorded for the same input and versions.
"""

import json
import tempfile
from pathlib import Path

import pytest

from render_serve.backends.probe_set import comparison_probes
from render_serve.fingerprint.manifest import hash_value
from render_serve.pipeline.probes import ASK, FIXED_PROBES, PROBE_DATE, Probe
from render_serve.pipeline.renderer import Renderer
from render_serve.protocol.errors import RenderError
from render_serve.render.formats.deepseek import DeepSeekV4, DeepSeekV32
from render_serve.render.formats.harmony import Harmony
from render_serve.render.formats.inkling import Inkling
from render_serve.render.formats.kimi_k3 import KimiK3
from render_serve.render.loading.model_files import load_model_files
from render_serve.render.options import RenderOptions
from tests.support import chats, toy_model
from tests.support.chat_templates import QUIRKS, TEMPLATES
from tests.support.dialects import CHAT, body_ids
from tests.support.toy_model import FULL, PARTS, STRICT, write_toy_model

GOLDEN = Path(__file__).with_name("rules_golden.json")
SETTINGS = (
    {},
    {"reasoning_effort": "none"},
    {"documents": [{"title": "T", "text": "<s>"}]},
    {"add_special_tokens": True},
    {"truncate_prompt_tokens": 99},
    {"continue_final_message": True},
)


def conversation(seed):
    body = chats.agent_request(seed, chats.SPECIAL if seed % 5 == 0 else ()) | SETTINGS[seed % 6]
    if "continue_final_message" in body:
        body["messages"].append(chats.say("assistant", "<think>So.</think>It is "))
    return Probe(f"conversation-{seed}", None, CHAT, body)


RESULT_IN_PARTS = [ASK, chats.calling(chats.call("{}")), chats.answer(chats.parts("a", "b"))]
BEGUN = [ASK, chats.say("assistant", "", reasoning="First")]
SPOKEN = [ASK, chats.calling(chats.call("{}"), content="Checking."), chats.answer("41")]
PROBES = [
    *FIXED_PROBES,
    *comparison_probes(toy_model.SPECIAL),
    *map(conversation, range(36)),
    Probe("result-in-parts", None, CHAT, {"messages": RESULT_IN_PARTS}),
    Probe("reasoning-continued", None, CHAT, {"messages": BEGUN, "continue_final_message": True}),
    Probe("text-beside-call", None, CHAT, {"messages": SPOKEN}),
]
# Shows every key of every message. The loop makes vLLM's profile pass content as parts.
DUMP = "{{ [tools, messages] | tojson }}"
LOOP = "{% for m in messages %}{% for part in m.content %}{% endfor %}{% endfor %}"
TOYS = {"full": FULL, "strict": STRICT, "parts": PARTS, "dump": DUMP, "dump parts": DUMP + LOOP}
CASES = {
    f"{name}, match {match}": (write, template, {"match": match})
    for write, templates in ((write_toy_model, TOYS), (chats.write_model, TEMPLATES | QUIRKS))
    for name, template in templates.items()
    for match in ("none", "vllm")
} | {
    kind.name: (write_toy_model, FULL if kind is KimiK3 else None, {"prompt_format": kind.name})
    for kind in (DeepSeekV32, DeepSeekV4, Inkling, KimiK3, Harmony)
}


def observe(case, folder):
    """The case's key, which holds the versions, and a hash of the IDs for each input's hash."""
    write, template, settings = CASES[case]
    write(folder, template)
    if case == Harmony.name:
        (folder / "tokenizer.json").unlink()  # It brings its own.
        (folder / "tokenizer_config.json").unlink()
    options = RenderOptions(encoder="tokenizers", cache=False, **settings)
    object.__setattr__(options, "tokenizer_loader", "file")  # The loader is not under test.
    renderer = Renderer(load_model_files(str(folder)), options)
    model = [template, renderer.fingerprint.vocabulary]
    seen = {}
    for probe in PROBES:
        try:
            output = hash_value(body_ids(renderer, probe.path, probe.body, PROBE_DATE))[:6]
        except RenderError:
            output = "no"
        seen[hash_value([model, probe.path, json.dumps(probe.body)])[:6]] = probe.name, output
    rules = ".".join(renderer.fingerprint.parts["rules"].values())
    return f"{case}, rules {rules}, format {renderer.extension.version}", seen


def recorded(key):
    line = json.loads(GOLDEN.read_text()).get(key, "") if GOLDEN.exists() else ""
    return dict(pair.split(":") for pair in line.split())


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.slow] * (c == Harmony.name)) for c in CASES]
)
def test_output_changes_only_with_a_version(case, tmp_path):
    key, seen = observe(case, tmp_path)
    old = recorded(key)
    changed = [name for given, (name, output) in seen.items() if old.get(given, output) != output]
    assert not changed, f"these probes' IDs changed, and no version did. {__doc__}"
    assert seen.keys() <= old.keys(), f"not recorded yet. {__doc__}"


if __name__ == "__main__":
    lines = {}
    for case in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            key, seen = observe(case, Path(scratch))
        old = recorded(key)
        lines[key] = " ".join(f"{k}:{old.get(k, output)}" for k, (_, output) in seen.items())
    GOLDEN.write_text(json.dumps(lines, indent=1) + "\n")
