import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from colibri_jax.errors import ModelError, PromptError
from colibri_jax.text.template import render_chat

MESSAGES = [{"role": "user", "content": "<b>café</b>"}, {"role": "assistant", "content": " oui "}]


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}\n    {% if m.role %}\n{{ eos_token }}\n  {% endif %}\n{% endfor %}",
        "{% for m in messages %}{{ m.role }}{% break %}{% endfor %}",
        "{{ messages | tojson }}{{ messages[0] | tojson(indent=2, sort_keys=true) }}",
        "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ messages[1].content }}{% endgeneration %}{{ x }}",
        "{{ strftime_now('%Y') }} {{ add_generation_prompt }} {{ tools is none }} {{ documents }} {{ unheard_of }}",
    ],
    ids=["white space", "loop controls", "tojson", "generation", "variables"],
)
def test_a_template_renders_as_in_transformers(source):
    expected, _ = render_jinja_template([MESSAGES], chat_template=source, add_generation_prompt=True, eos_token="</s>")
    assert [render_chat(source, MESSAGES, {"eos_token": "</s>"})] == expected


def test_a_templates_refusal_is_the_prompts_fault():
    with pytest.raises(PromptError, match="roles must alternate"):
        render_chat("{{ raise_exception('roles must alternate') }}", MESSAGES, {})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% if %}", "TemplateSyntaxError"),
        ("{{ 1 / 0 }}", "ZeroDivisionError"),
        ("{{ messages.__class__.__name__ }}", "SecurityError"),
        ("{{ messages.pop() }}", "SecurityError"),
        ("{% include 'setup.cfg' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{% for _ in range(99999) %}{% for _ in range(99999) %}on and on{% endfor %}{% endfor %}", "wrote more than"),
    ],
)
def test_a_broken_template_is_the_models_fault(source, message):
    with pytest.raises(ModelError, match=message):
        render_chat(source, MESSAGES, {})


def test_the_limit_on_output_never_refuses_a_long_message():
    content = "x" * 5_000_000
    assert render_chat("{{ messages[0].content }}", [{"role": "user", "content": content}], {}) == content
