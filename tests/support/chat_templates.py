"""Small chat templates, each with habits that real ones have."""

_OPEN = "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
_TOOLS = "{% if tools %}<|open|>tools\n{{ tools | tojson }}<|close|>{% endif %}"
_STRICT = """
{%- set ns = namespace(count=0) %}
{%- for m in turns if m.role != 'tool' and not m.tool_calls %}
  {%- if m.role != ['user', 'assistant'][ns.count % 2] %}
    {{- raise_exception('roles must alternate') }}
  {%- endif %}
  {%- set ns.count = ns.count + 1 %}
{%- endfor %}"""

TEMPLATES = {
    # Writes any role, and only string content. It knows nothing of tools.
    "plain": """{{ bos_token }}
{%- for m in messages %}{{ '<|open|>' + m.role + '\n' + m.content + '<|close|>' }}{% endfor %}"""
    + _OPEN,
    # Shows everything in every form.
    "able": _TOOLS
    + """
{%- for d in documents or [] %}<|open|>document {{ d.title }}{{ d.text }}<|close|>{% endfor %}
{%- if reasoning_effort %}<|open|>effort {{ reasoning_effort }}<|close|>{% endif %}
{%- for m in messages %}<|open|>{{ 'operator' if m.role == 'developer' else m.role }}
  {{- ' ' + m.name if m.name }}{{ '\n' }}
  {%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
  {%- if m.content is string %}{{ m.content }}
  {%- else %}{% for part in m.content %}{{ part.text | trim }}{% endfor %}{% endif %}
  {%- for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments
      if c.function.arguments is string else c.function.arguments | tojson }}]{% endfor -%}
  <|close|>
{%- endfor %}"""
    + _OPEN
    + "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}",
    # Has no system role, insists on alternation, and trims.
    "alternating": "{% set turns = messages %}"
    + _STRICT.replace(" if m.role != 'tool' and not m.tool_calls", "")
    + "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content | trim }}<|close|>{% endfor %}"
    + _OPEN,
    # Reads parts only.
    "parts": """{% for m in messages %}<|open|>{{ m.role }}
{% for part in m.content %}{{ part.text }}{% endfor %}<|close|>{% endfor %}"""
    + _OPEN,
    # One call a turn, with no text beside it. Arguments and results go through tojson.
    "single_call": _TOOLS
    + """{% for m in messages %}<|open|>{{ m.role }}
{% if m.tool_calls %}
  {%- if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}
  {{- m.tool_calls[0].function | tojson }}
{%- elif m.role == 'tool' %}{{ m.content | tojson }}
{%- else %}{{ m.content }}{% endif %}<|close|>{% endfor %}"""
    + _OPEN,
    # Wants IDs of nine characters and alternation. The system text rides on a final user turn.
    "nine": """{% set system = messages[0].content if messages[0].role == 'system' %}
{%- set turns = messages[1:] if messages[0].role == 'system' else messages %}"""
    + _STRICT
    + _TOOLS
    + """{% for m in turns %}
  {%- for id in (m.tool_calls or []) | map(attribute='id') | list
      + ([m.tool_call_id] if m.role == 'tool' else []) %}
    {%- if id | length != 9 %}{{ raise_exception('IDs have nine characters') }}{% endif -%}
    ({{ id }})
  {%- endfor -%}
  [TURN]{{ system + '\n' if system and loop.last and m.role == 'user' }}{{ '' + m.content }}
  {%- for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}
{%- endfor %}""",
    # Keeps only the last system text, at the top. Cuts reasoning out. Wants argument text.
    "hoisting": """{% set ns = namespace(system='') %}
{%- for m in messages if m.role == 'system' %}{% set ns.system = m.content %}{% endfor %}
{{- ns.system }}
{%- for m in messages if m.role in ('user', 'assistant', 'tool') -%}
  <|speaker|>{{ m.role }}:{{ m.content.split('</think>')[-1] }}
  {%- for c in m.tool_calls %}{{ c.function.name + '(' + c.function.arguments + ')' }}{% endfor %}
{%- endfor %}
{%- if add_generation_prompt %}<|speaker|>assistant:<think>{% endif %}""",
    # Needs a list of tools, and writes its own summary of each. Drops earlier reasoning.
    "summarising": """{% for t in tools | map(attribute='function') | list + tools[:0] %}
  {{- t.name + ': ' + t.description }}
  {%- for key, p in t.parameters.properties.items() %}<{{ key }}>{{ p.description }}{% endfor %}
{%- endfor %}
{%- for m in messages %}
  {%- if m.role == 'system' and not loop.first %}{{ raise_exception('too late') }}{% endif %}
  {%- if m.role not in ('system', 'user', 'assistant', 'tool') %}{{ raise_exception('role?') }}
  {%- endif -%}
  <|open|>{{ m.role }}{{ '\n' }}
  {%- if m.thinking and loop.revindex <= 2 %}<think>{{ m.thinking }}</think>{% endif %}
  {{- '' + m.content }}
  {%- for c in m.tool_calls %}{{ c.function.name }}
    {%- for key, value in c.function.arguments | items %} {{ key }}={{ value }}{% endfor %}
  {%- endfor %}<|close|>
{%- endfor %}"""
    + _OPEN,
}

_TURNS = "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>{% endfor %}"


def _with_ids(in_call, in_result):
    return (
        _TOOLS + "{% set ns = namespace(count=0) %}"
        "{% for m in messages %}<|open|>{{ m.role }}\n{% for c in m.tool_calls %}"
        f"[{in_call} {{{{ c.function.arguments | tojson }}}}]"
        "{% set ns.count = ns.count + 1 %}{% endfor %}"
        f"{{% if m.role == 'tool' %}}{in_result}={{% endif %}}"
        "{{ m.content }}<|close|>{% endfor %}" + _OPEN
    )


# Each has one habit that would end an agent's conversation, or mislead its model.
QUIRKS = {
    "three_efforts": "{% if reasoning_effort | default('low') not in ['low', 'medium', 'xhigh'] %}"
    "{{ raise_exception('no such effort') }}{% endif %}effort={{ reasoning_effort }};"
    + _TURNS
    + _OPEN,
    # A call's ID is the only place that names its tool.
    "naming_ids": _with_ids("{{ c.id }}", "{{ m.tool_call_id }}"),
    # These make up an ID for each call, and print the client's for its result.
    "ids_by_turn": _with_ids("fn.{{ c.function.name }}-{{ loop.index0 }}", "{{ m.tool_call_id }}"),
    "ids_by_chat": _with_ids("{{ c.function.name }}:{{ ns.count }}", "{{ m.tool_call_id }}"),
    # Makes up the IDs of results too, by counting them.
    "ids_by_order": _with_ids(
        "{{ c.function.name }}:{{ ns.count }}",
        "{% set at = messages[:loop.index0] | selectattr('role', 'eq', 'tool') | list | length %}"
        "{{ (messages | selectattr('tool_calls') | map(attribute='tool_calls') | sum(start=[])"
        " | map(attribute='function.name') | list)[at] }}:{{ at }}",
    ),
    # Prints no ID, and names a result after the first call that has its ID.
    "unseen_ids": _with_ids(
        "{{ c.function.name }}",
        "{{ messages | selectattr('tool_calls') | map(attribute='tool_calls') | sum(start=[])"
        " | selectattr('id', 'eq', m.tool_call_id) | map(attribute='function.name') | first }}",
    ),
    # Results stand inside the turn that called for them, and its text after them closes it.
    # Reasoning is shown only before calls.
    "inline_results": _TOOLS
    + """{% for m in messages %}
  {%- if m.role == 'tool' %}({{ m.content }})
    {%- if loop.last or loop.nextitem.role != 'tool' %}
      {%- set asker = messages[:loop.index0] | selectattr('tool_calls') | list | last %}
      {{- asker.content + '<|close|>' if asker.content }}
    {%- endif %}
  {%- else %}<|open|>{{ m.role + '\n' }}
    {%- if m.tool_calls and m.reasoning %}<plan>{{ m.reasoning }}</plan>{% endif %}
    {%- for c in m.tool_calls %}[{{ c.function | tojson }}]{% endfor %}
    {{- m.content + '<|close|>' if not m.tool_calls }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role == 'user' %}<|open|>assistant
{{ '<plan></plan>' if enable_thinking is false }}{% endif %}""",
    # A user's turn ends with the cue to answer, and there is no generation prompt.
    "cued": "{% for m in messages %}{% if m.role == 'user' %}[ASK]{{ m.content }}[/ASK]"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
    # Shows no reasoning, and opens it in the generation prompt if asked to.
    "opens_thought": _TURNS + _OPEN + "{{ '[THINK]' if add_generation_prompt and thinking }}",
}
