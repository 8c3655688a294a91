"""Reads vLLM's `/tokenize` and `/detokenize`, and TensorRT-LLM's request to truncate a cache."""

import dataclasses

from render_serve.protocol.call import Call
from render_serve.protocol.conversation import Completion, Json, Prompt
from render_serve.render.dialects.chat import read_chat_conversation
from render_serve.render.dialects.chat_messages import read_messages
from render_serve.render.dialects.fields import Fields, Rules, check_count, refuse
from render_serve.render.dialects.options import read_cache_salt, read_truncation
from render_serve.render.dialects.token_ids import check_vocabulary, id_list


def read_tokenize(json: Json, rules: Rules) -> Call:
    body = Fields(json)
    prompt: Prompt
    if json.get("messages") is None:
        prompt = Completion(
            prompt=body.required("prompt", str),
            add_special_tokens=body.flag("add_special_tokens", True),
            truncation=read_truncation(body),
            cache_salt=read_cache_salt(body),
        )
    elif json.get("prompt") is None:
        prompt = read_chat_conversation(body, rules)
    else:
        refuse("prompt", "cannot be sent together with messages")
    return Call(prompts=[prompt], model=body.optional("model", str))


def read_detokenize(json: Json, vocab_size: int) -> tuple[list[int], bool]:
    """The IDs, and whether to leave special tokens out."""
    ids = id_list(json.get("tokens"), "tokens")
    check_vocabulary(ids, vocab_size, "tokens")
    return ids, Fields(json).flag("skip_special_tokens")


def read_truncate(json: Json, rules: Rules) -> Call:
    """The prompts are the whole conversation and, unless it is empty, the part to retain."""
    body = Fields(json)
    prompts = [read_chat_conversation(body, rules)]
    if retained := body.optional("messages_to_retain", list):
        check_count("messages_to_retain", len(retained), rules.max_messages, "--max-messages")
        messages = read_messages(retained, "messages_to_retain")
        prompts.append(dataclasses.replace(prompts[0], messages=messages))
    return Call(prompts=prompts, model=body.optional("model", str))
