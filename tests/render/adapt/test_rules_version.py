"""Fails when prompts change and `RULES_VERSION` does not: two such builds would share a digest."""

import hashlib
import json

from render_serve.render.adapt.rules import RULES_VERSION
from render_serve.render.adapt.vllm_profile import VllmProfile
from render_serve.render.dialects.chat import read_chat
from tests.support.chat_templates import TEMPLATES
from tests.support.chats import SPECIAL, agent_request, say

# Add a line for a new version. Never change the line of one that was released.
GOLDEN = {1: "19ce8ab753c3a716c42f34d2030ca1ef"}

SETTINGS = (
    {},
    {"reasoning_effort": "none"},
    {"documents": [{"title": "T", "text": "<s>"}]},
    {"add_special_tokens": True},
    {"truncate_prompt_tokens": 99},
    {"continue_final_message": True},
)


def outputs(renderer):
    profile = VllmProfile(renderer.templates["default"])
    for seed in range(36):
        request = agent_request(seed, SPECIAL if seed % 5 == 0 else ()) | SETTINGS[seed % 6]
        if "continue_final_message" in request:
            request["messages"].append(say("assistant", "<think>So.</think>It is "))
        yield renderer.render(request).token_ids
        yield profile.fit(read_chat(request).prompts[0], {})


def test_prompts_change_only_with_the_version(render):
    everything = [list(outputs(render.renderer(name))) for name in TEMPLATES]
    digest = hashlib.sha256(json.dumps(everything).encode()).hexdigest()[:32]
    assert digest == GOLDEN[RULES_VERSION], "prompts changed: raise RULES_VERSION"
