"""Chat templates written for the tests. Each has the traits of a real family's, in few lines."""
# ruff: noqa: RUF001

_THINK_SWITCH = """
{%- if add_generation_prompt %}<|im_start|>assistant
{{ '<think>\n\n</think>\n\n' if enable_thinking is false else OPEN }}{% endif %}"""

TEMPLATES = {
    # Takes nearly anything. It moves inline reasoning out of the content, and drops the old.
    "qwen3": """
{%- if tools %}<|im_start|>system
Call with <tool_call>JSON</tool_call>: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.role == 'assistant' and loop.last %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{{- m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}
{%- for c in m.tool_calls or [] %}<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}"""
    + _THINK_SWITCH.replace("OPEN", "''"),
    # One system message, which must be first. It needs a user's turn, and arguments as a dict.
    "qwen3.5": """
{%- if not messages | selectattr('role', 'eq', 'user') | list %}{{ raise_exception('No user.') }}
{%- endif %}
{%- if tools %}<|im_start|>system
Call with <tool_call><function=NAME>: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- for m in messages %}
{%- if m.role not in ('user', 'assistant', 'tool') and not (m.role == 'system' and loop.first) %}
{{- raise_exception('That role cannot come here.') }}{% endif %}<|im_start|>{{ m.role }}
{% if m.role == 'assistant' and loop.last %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{{- m.content | trim }}
{%- for c in m.tool_calls or [] %}<tool_call>
<function={{ c.function.name }}>
{% for key, value in c.function.arguments.items() %}<parameter={{ key }}>
{{ value if value is string else value | tojson }}
</parameter>
{% endfor %}</function>
</tool_call>{% endfor %}<|im_end|>
{% endfor %}"""
    + _THINK_SWITCH.replace("OPEN", "'<think>\n'"),
    # Shows no tools, gathers system messages at the top, and always reasons. It joins strings with
    # +, and shows calls only if the content is None.
    "deepseek": """
{%- for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}
{%- for m in messages %}
{%- if m.role == 'user' %}{{ '<｜User｜>' + m.content }}
{%- elif m.role == 'tool' %}{{ '<｜tool▁output｜>' + m.content }}
{%- elif m.role == 'assistant' and m['content'] is none %}<｜Assistant｜><｜tool▁calls▁begin｜>
{%- for c in m.tool_calls %}
{{- '<｜tool▁call▁begin｜>function<｜tool▁sep｜>' + c.function.name + '\n```json\n' }}
{{- c.function.arguments + '\n```<｜tool▁call▁end｜>' }}{% endfor %}<｜tool▁calls▁end｜>
{%- elif m.role == 'assistant' %}{{ '<｜Assistant｜>' + m['content'].split('</think>')[-1] }}
{%- endif %}{% endfor %}
{%- if add_generation_prompt %}{{ '<｜Assistant｜><think>\n' }}{% endif %}""",
    # One call to a message, with no text beside it. Tools go into the first turn, whoever's it is.
    "llama3.1": """
{%- set first = 1 if messages[0].role == 'system' else 0 %}
{%- for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>
{% if tools and loop.index0 == first %}Give "parameters": for {{ tools | tojson }} {{ m.content }}
{%- elif 'tool_calls' in m %}
{%- if m.tool_calls | length != 1 %}{{ raise_exception('One call at a time.') }}{% endif %}
{%- set f = m.tool_calls[0].function %}
{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}
{%- else %}{{ m.content | trim }}{% endif %}<|eot_id|>{% endfor %}
{%- if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{% endif %}""",
    # Strict alternation, with no system role and no tools.
    "gemma": """
{%- for m in messages %}
{%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Alternate.') }}{% endif %}
<start_of_turn>{{ m.role }} {{ m.content | trim }}<end_of_turn>{% endfor %}
{%- if add_generation_prompt %}<start_of_turn>assistant {% endif %}""",
    # Strict alternation after an optional system message. A later one is passed over silently.
    "command-r": """
{%- set rest = messages[1:] if messages[0].role == 'system' else messages %}
{%- if messages[0].role == 'system' %}<|SYSTEM|>{{ messages[0].content }}<|END|>{% endif %}
{%- for m in rest %}
{%- if (m.role == 'user') != loop.cycle(true, false) %}{{ raise_exception('Alternate.') }}
{%- elif m.role == 'user' %}<|USER|>{{ m.content }}<|END|>
{%- elif m.role == 'assistant' %}<|BOT|>{{ m.content }}<|END|>{% endif %}{% endfor %}
{%- if add_generation_prompt %}<|BOT|>{% endif %}""",
    # Reads the tools from the system message, as text. It shows no calls.
    "phi4-mini": """
{%- for m in messages %}{{ '<|' + m.role + '|>' + m.content }}
{%- if m.role == 'system' and 'tools' in m %}{{ '<|tool|>' + m.tools + '<|/tool|>' }}{% endif -%}
<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}""",
    # Shows tools, documents and results, but no calls. A system message replaces its instructions.
    "granite": """
{%- if messages[0].role != 'system' %}<|start_of_role|>system<|end_of_role|>
{%- if tools %}Answer with <|tool_call|> and a list.
{%- elif thinking %}Use <think></think> and <response></response>.{% endif %}<|end_of_text|>
{%- endif %}
{%- if tools %}<|start_of_role|>tools<|end_of_role|>{{ tools | tojson }}<|end_of_text|>{% endif %}
{%- for d in documents or [] %}<|start_of_role|>document<|end_of_role|>{{ d.text }}{% endfor %}
{%- for m in messages %}
{{- '<|start_of_role|>' + m.role + '<|end_of_role|>' + m.content }}<|end_of_text|>{% endfor %}
{%- if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}""",
    # Alternation counts only turns of text. Ids have nine characters, and no answer may be empty.
    "mistral": """
{%- set count = namespace(turns=0) %}
{%- if tools %}[TOOLS]{{ tools | tojson }}[/TOOLS]{% endif %}
{%- for m in messages %}
{%- if m.role == 'system' and loop.first %}[SYSTEM]{{ m.content }}
{%- elif m.role == 'tool' %}
{%- if m.tool_call_id | length != 9 %}{{ raise_exception('Nine.') }}{% endif %}
[RESULT]{{ m.tool_call_id }} {{ m.content }}
{%- elif m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | tojson }}
{%- elif m.role != ('user', 'assistant')[count.turns % 2] or not m.content %}
{{- raise_exception('Alternate, with text.') }}
{%- else %}{% set count.turns = count.turns + 1 %}
{{- '[INST]' + m.content + '[/INST]' if m.role == 'user' else m.content }}{% endif %}
{%- endfor %}""",
    # Shows only a message's first call, and refuses text and reasoning together beside it.
    "gpt-oss": """
{%- set seen = namespace(name='') %}
<|start|>system<|message|>Effort: {{ reasoning_effort or 'medium' }}<|end|>
{%- if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}
{%- for m in messages %}
{%- if m.role == 'user' or (m.role in ('system', 'developer') and loop.first) %}
<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>
{%- elif m.role == 'tool' %}
{%- if not seen.name %}{{ raise_exception('No call.') }}{% endif %}
<|start|>functions.{{ seen.name }}<|message|>{{ m.content | tojson }}<|end|>
{%- elif m.tool_calls %}{% set f = m.tool_calls[0].function %}{% set seen.name = f.name %}
{%- if m.content and m.thinking %}{{ raise_exception('Not both.') }}{% endif %}
{%- if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>
{%- endif %}
<|start|>assistant<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json<|message|>
{{- f.arguments | tojson }}<|call|>
{%- elif m.role == 'assistant' %}{% set seen.name = '' %}
<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}""",
    # Shows ids and names, which are all that tells the model which tool was called.
    "kimi": """
{%- if tools %}<|im_system|>{{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_user|>{{ m.name or m.role }}<|im_middle|>
{{- m.tool_call_id ~ ' ' if m.role == 'tool' }}{{ m.content }}
{%- for c in m.tool_calls or [] %}<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>
{{- c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_user|>assistant<|im_middle|>{% endif %}""",
    # A multimodal model's, which shows content only as a list of parts.
    "parts": """
{%- for m in messages %}{{ m.role }}: {% for part in m.content %}{{ part['text'] }}{% endfor -%}
<end_of_utterance>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}""",
}
