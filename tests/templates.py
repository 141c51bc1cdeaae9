"""Chat templates with the ways of published ones, in the marks of the tiny models."""

# Like Qwen3.5's: one system message, arguments between tags, reasoning that is opened for the model, and that is kept
# only since the user's last question.
REASONER = (
    "{% set ns = namespace(last_query_index=-1) %}"
    "{% for m in messages if m.role == 'user' %}{% set ns.last_query_index = 0 %}{% endfor %}"
    "{% if ns.last_query_index < 0 %}{{ raise_exception('no question') }}{% endif %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.last_query_index = loop.index0 %}{% endif %}{% endfor %}"
    "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('system comes first') }}{% endif %}"
    "<|start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.index0 > ns.last_query_index %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ '' if loop.first else '\n' }}<tool_call>\n<function={{ call.function.name }}>\n"
    "{% for key, value in call.function.arguments | items %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>{% endfor %}<|end|>{% endfor %}"
    "<|start|>assistant\n<think>\n{% if enable_thinking is false %}{{ '\n' }}</think>\n\n{% endif %}"
)

# Like Mistral's: strict turns, ids of nine characters, and a system prompt that is written only into a last question.
STRICT = (
    "{% set system = messages[0].content if messages[0].role == 'system' %}"
    "{% set turns = messages[1:] if system else messages %}{% set ns = namespace(spoken=0) %}"
    "{% if tools %}[TOOLS]{{ tools | tojson }}{% endif %}"
    "{% for m in turns %}"
    "{% if m.role != 'tool' and not m.tool_calls %}"
    "{% if m.role != ['user', 'assistant'][ns.spoken % 2] %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "{% set ns.spoken = ns.spoken + 1 %}{% endif %}"
    "{% if m.role == 'assistant' and not (m.content or m.tool_calls) %}{{ raise_exception('empty') }}{% endif %}"
    "{% for id in (m.tool_calls or []) | map(attribute='id') | list + ([m.tool_call_id] if m.role == 'tool' else []) %}"
    "{% if id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}{% endfor %}"
    "[{{ m.role }}]{{ system ~ ' ' if system and loop.last and m.role == 'user' }}{{ m.content }}"
    "{% if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}"
    "{% endfor %}"
)

# Like Mixtral's and Gemma's: the user and the assistant in turn, and nothing else.
BARE = (
    "{% for m in messages %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}{% endfor %}"
)

# Like gpt-oss's, which leaves a later system message out, and DeepSeek's, which moves it to the top.
DROPPING = (
    "{% for m in messages if m.role != 'system' or m is sameas messages[0] %}[{{ m.role }}]{{ m.content }}{% endfor %}"
)
HOISTING = (
    "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
    "{% for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endfor %}"
)
LENIENT = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
