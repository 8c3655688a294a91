"""A model folder small enough to load in milliseconds, with templates that show every field."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from render_serve import Renderer

SPECIAL = ["<s>", "<|im_start|>", "<|im_end|>"]

# Shows every value that it is given, and so exposes any change in what reaches a template.
FULL = """\
{{ bos_token }}{{ strftime_now('%Y-%m-%d') }}
{% for name, value in [('tools', tools), ('documents', documents), ('effort', reasoning_effort),
                       ('thinking', enable_thinking), ('style', style)] %}
{% if value is defined and value is not none %}{{ name }}={{ value | tojson }}
{% endif %}
{% endfor %}
{% for message in messages %}
<|im_start|>{{ message.role }} {{ message.name }} {{ message.tool_call_id }}
{% if message.reasoning_content %}({{ message.reasoning_content }}){% endif %}
{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}
{{ message.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

# Knows two roles and plain text, so that the renderer has to adapt nearly everything.
STRICT = """\
{% for message in messages %}
{% if message.role not in ['user', 'assistant'] %}{{ raise_exception('unknown role') }}{% endif %}
<|im_start|>{{ message.role + ': ' + message.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant: {% endif %}"""

PARTS = """\
{% for message in messages %}
<|im_start|>{{ message.role }}
{% for part in message.content %}[{{ part.text }}]{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def toy_tokenizer():
    merges = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("i", "s"), ("Ċ", "Ċ"), ("4", "2")]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(a + b for a, b in merges)]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", len(tokens))]
    )
    return tokenizer


def write_toy_model(folder, template=FULL, tokenizer=None):
    folder.mkdir(parents=True, exist_ok=True)
    (tokenizer or toy_tokenizer()).save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "<|im_end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text('{"max_position_embeddings": 8192}')
    return folder


def toy_renderer(folder, template=FULL, tokenizer=None, **options):
    model = write_toy_model(folder, template, tokenizer)
    return Renderer.from_pretrained(model, **{"encoder": "tokenizers", **options})
