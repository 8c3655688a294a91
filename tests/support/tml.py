"""Thinking Machines' `tml-renderers`, and models that have the vocabularies that it embeds."""

import json

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from render_serve import Renderer
from render_serve.render.encoding.byte_level import CHAR_OF_BYTE
from tests.support.data import peer_package


def package():
    return peer_package("tml_renderers", "RENDER_SERVE_TEST_TML")


def renderer_with(vocabulary, splits, model_type, folder):
    """Our renderer for a model with these tokens. The package shows no merges, only ranks."""
    size = max(map(vocabulary.encode_special, vocabulary.special_tokens())) + 1
    ranks, special = {}, []
    for rank in range(size):
        if vocabulary.is_special_token(rank):
            special.append(token := vocabulary.decode([rank]))
        else:
            token = _ordinary(vocabulary, rank)
        ranks[token] = rank
    merges = [
        (token[:cut], token[cut:])
        for token in ranks
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    steps = [pre_tokenizers.Split(Regex(split), behavior="isolated") for split in splits]
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, bytewise])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return Renderer.from_pretrained(folder)


def _ordinary(vocabulary, rank):
    try:
        return vocabulary.decode_bytes([rank]).decode("latin-1").translate(CHAR_OF_BYTE)
    except (KeyError, ValueError):
        return f"no token {rank}"


def messages_of(request):
    """The package has no developer role, and one name for reasoning."""
    names = {"reasoning": "reasoning_content"}
    messages = [{names.get(k, k): v for k, v in m.items()} for m in request["messages"]]
    messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    return package().chat.OpenAIMessage.from_openai_chat_dicts(messages, tools=request.get("tools"))


def ids_of(rendered):
    return [token for span in rendered[0] for token in span.span.tokens]
