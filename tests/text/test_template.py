import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from colibri_jax.errors import ModelError, PromptError
from colibri_jax.machine.worker import OverrunError, Worker
from colibri_jax.text.template import ChatTemplate

MESSAGES = [{"role": "user", "content": "<b>café</b>"}, {"role": "assistant", "content": " oui "}]


def render_chat(source, messages, special_tokens):
    return ChatTemplate(source, special_tokens).render(messages)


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


def test_a_template_may_change_lists_but_only_its_own_copies():
    source = "{% set n = namespace(ids=[]) %}{% set _ = n.ids.append(messages.pop().role) %}{{ n.ids.pop(0) }}"
    assert (render_chat(source, MESSAGES, {}), len(MESSAGES)) == ("assistant", 2)


def test_a_templates_refusal_is_the_prompts_fault():
    with pytest.raises(PromptError, match="roles must alternate"):
        render_chat("{{ raise_exception('roles must alternate') }}", MESSAGES, {})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% if %}", "TemplateSyntaxError"),
        ("{{ 1 / 0 }}", "ZeroDivisionError"),
        ("{{ messages.__class__.__name__ }}", "SecurityError"),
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


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}", "took more than 0.3"),
        ("{{ (messages | length + 7) ** 999999999 > 0 }}", "took more than 0.3"),
        ("{{ 'x' * 700000000 }}", "needed more than 17.0 MiB"),
        ("{{ messages[0].role | center(700000000) | length }}", "needed more than 17.0 MiB"),
        ("{% set n = namespace(s='x') %}{% for _ in range(40) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "needed more"),
    ],
)
def test_a_template_is_stopped_at_its_limits_and_then_renders_other_messages(source, message, monkeypatch):
    monkeypatch.setattr("colibri_jax.text.template.RENDER_S", 0.3)
    template = ChatTemplate(f"{{% if messages[1] %}}{source}{{% endif %}}{{{{ messages[0].role }}}}", {})
    with pytest.raises(ModelError, match=message):
        template.render(MESSAGES, context=4096)
    assert template.render(MESSAGES[:1], context=4096) == "user"


def test_a_template_that_is_too_large_to_parse_reads_no_variables():
    assert ChatTemplate("{{ tools }}", {}).variables == {"tools"}
    assert ChatTemplate("{{ tools }}" * 300_000, {}).variables == set()


def test_parsing_is_tried_again_after_an_overrun_but_only_once_a_render_has_worked(monkeypatch):
    template, tries = ChatTemplate("{{ tools }}", {}), []

    def overrun(*arguments):
        tries.append(arguments)
        raise OverrunError("got no processor time")

    with monkeypatch.context() as patch:
        patch.setattr(Worker, "call", overrun)
        assert template.variables == template.variables == set()
    assert len(tries) == 1
    template.render(MESSAGES)
    assert template.variables == {"tools"}


@pytest.mark.parametrize(("count", "limit_s"), [(1000, 4), (15_000, 8)])
def test_more_messages_get_more_time_up_to_a_cap(monkeypatch, count, limit_s):
    monkeypatch.setattr(Worker, "call", lambda _, limits, *rest: limits.processor_s)
    assert ChatTemplate("", {}).render(MESSAGES[:1] * count) == limit_s
