"""Talking to a model on the page."""

import re

import pytest
from playwright.sync_api import expect

from tests.serve.browsing import CONTEXT, PHONE

MARKDOWN = """# Title

| a | b |
| - | -: |
| 1 | 2 |

3. **three**
4. `a<b`
   - [x] done

```python
if a < b:
    print("&amp;")
```"""
CODE = 'if a < b:\n    print("&amp;")'


def said(request):
    return [message["content"] for message in request["messages"]]


def test_markdown_is_rendered_and_the_history_is_sent_as_it_was_written(tab, site):
    site.says(MARKDOWN)
    tab.ask("why")
    expect(tab[".text h1"]).to_have_text("Title")
    expect(tab[".text td[align=right]"]).to_have_text("2")
    expect(tab[".text ol[start='3'] strong"]).to_have_text("three")
    expect(tab[".text li code"]).to_have_text("a<b")
    expect(tab[".text ul"]).to_have_text("☑ done")
    tab.ask("and")
    assert said(tab.requests[-1]) == ["why", MARKDOWN, "and"]
    expect(tab[".note"].last).to_contain_text("prompt tokens reused")


@pytest.mark.parametrize(("host", "is_secure"), [("127.0.0.1", True), ("lan.test", False)])
def test_code_is_copied_also_over_plain_http(open_tab, site, host, is_secure):
    tab = open_tab(host=host)
    assert tab.page.evaluate("isSecureContext") == is_secure
    site.says(MARKDOWN.replace("&amp;", host))
    tab.ask("why")
    tab.button("Copy code").click()
    expect(tab.button("Copied")).to_be_visible()
    tab.box.press("ControlOrMeta+v")
    expect(tab.box).to_have_value(CODE.replace("&amp;", host))


def test_an_answer_is_rendered_as_it_comes_with_its_thinking_folded(tab):
    tab.hold_answers()
    tab.send("why")
    tab.feed(reasoning_content="Let me see.")
    expect(tab[".thinking summary"]).to_have_text("Thinking…")
    expect(tab[".reasoning"]).to_be_hidden()
    tab[".thinking summary"].click()
    tab.feed(content="**So:**\n\n```py\na = 1")
    expect(tab[".text pre"]).to_have_text("a = 1")
    shown = [tab[selector].element_handle() for selector in (".text strong", ".code button")]
    tab.feed(content=" & 2")
    expect(tab[".text pre"]).to_have_text("a = 1 & 2")
    assert all(each.evaluate("element => element.isConnected") for each in shown)
    expect(tab[".reasoning"]).to_be_visible()


def test_the_log_follows_an_answer_until_the_user_scrolls_up(tab):
    tab.hold_answers()
    tab.send("why")
    tab.feed(content="line\n\n" * 60 + "middle")
    expect(tab.page.get_by_text("middle")).to_be_in_viewport()
    tab["#messages"].evaluate("log => new Promise(done => { log.onscroll = done; log.scrollTop = 0; })")
    tab.feed(content="\n\nend")
    expect(tab[".text"]).to_contain_text("end")
    expect(tab[".user"]).to_be_in_viewport()


def test_no_text_becomes_markup_or_makes_a_request(tab, site):
    elsewhere = f"http://elsewhere.test:{site.port}/a.png"
    markup = f'<img src="{elsewhere}" onerror="document.title=1"><b>bold</b>'
    links = f"![cat]({elsewhere}) ![own](/health) [run](javascript:alert(1))"
    tab.configure({"System prompt": markup})
    tab.hold_answers()
    tab.send(markup)
    tab.feed(reasoning_content=markup)
    tab.feed(content=f'{markup}\n\n<style>*{{}}</style>\n\n<pre><b>x</b>\n\n{links}\n\n```"><b>\n1\n```')
    tab.end_answer()
    tab.wait()
    for selector in ".user", ".reasoning", ".text", "#system-text":
        expect(tab[selector]).to_contain_text(markup)
    expect(tab[".text"]).to_contain_text("<style>*{}</style>")
    assert tab["body :is(img, b, style, script)"].count() == 0
    assert set(tab["a[href]"].evaluate_all("links => links.map(link => link.protocol + link.hostname)")) == {
        "http:elsewhere.test"
    }
    expect(tab.page.get_by_role("link", name="image: cat")).to_have_attribute("rel", "noopener noreferrer")


def test_a_formula_keeps_its_backslashes_and_asterisks(tab):
    formulas = [r"\(a*b*c <b>\)", r"\[ \{x\} \]"]
    tab.hold_answers()
    tab.send("why")
    tab.feed(content=" **or** ".join(formulas))
    expect(tab[".text code"]).to_have_text(formulas)
    expect(tab[".text strong"]).to_have_text("or")


def test_markdown_that_is_nested_too_deeply_is_shown_as_written(tab):
    tab.hold_answers()
    tab.send("why")
    tab.feed(content=">" * 20_000 + " deep")
    expect(tab[".text .verbatim"]).to_contain_text(">>> deep")


def test_the_system_prompt_and_sampling_reach_the_server_and_a_cut_answer_goes_on(tab, site):
    site.says("@" * 9)
    tab.configure({"System prompt": "Be brief.", "Temperature": 0, "Top-p": 0.5, "Max tokens": 4})
    tab.page.reload()
    tab.ask("why")
    (request,) = tab.requests
    assert request["messages"][0] == {"role": "system", "content": "Be brief."}
    assert (request["temperature"], request["top_p"], "top_k" in request) == (0, 0.5, False)
    expect(tab[".text"]).to_have_text("@@@@")
    expect(tab[".note"]).to_contain_text("Cut off at its limit")
    site.says(" ok")
    tab.button("Continue").click()
    expect(tab[".text"]).to_have_text("@@@@ ok")


def test_retry_and_edit_replace_the_last_turn_and_an_earlier_edit_keeps_the_original(tab, site):
    def edit(index, text):
        tab.button("Edit the message").nth(index).click()
        tab["#text-field"].fill(text)
        tab.button("Ask again").click()
        expect(tab[".user"].last).to_have_text(text)
        tab.wait()

    tab.ask("one")
    tab.ask("two")
    site.says("Better.")
    tab.button("Retry").click()
    expect(tab[".text"]).to_have_text(["Fine.", "Better."])
    edit(1, "three")
    assert said(tab.requests[-1]) == ["one", "Fine.", "three"]
    edit(0, "four")
    assert said(tab.requests[-1]) == ["four"]
    tab.button("one").click()
    expect(tab[".user"]).to_have_text(["one", "three"])
    tab.button("New chat").click()
    tab.ask("fiev")
    edit(0, "five")
    expect(tab["#title"]).to_have_text("five")


def test_a_retry_that_is_stopped_before_its_first_token_leaves_the_answer_as_it_was(tab):
    tab.ask("why")
    note = tab[".note"].inner_text()
    tab.hold_answers()
    tab.button("Retry").click()
    tab.button("Stop").click()
    tab.wait()
    assert (tab[".text"].inner_text(), tab[".note"].inner_text()) == ("Fine.", note)
    expect(tab.button("Continue")).to_have_count(0)


def test_a_double_click_on_send_asks_once_and_stop_keeps_what_was_written(tab):
    tab.hold_answers()
    tab.box.fill("why")
    tab.button("Send").dblclick()
    tab.feed(content="Because")
    expect(tab[".note"]).to_have_text("Writing…")
    expect(tab[".user"]).to_have_text(["why"])
    tab.button("Stop").click()
    expect(tab[".note"]).to_have_text("Stopped")
    expect(tab[".text"]).to_have_text("Because")


def test_enter_sends_unless_it_ends_a_composition_or_comes_with_shift(tab):
    tab.box.fill("日本")
    tab.box.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    tab.box.dispatch_event("keydown", {"key": "Enter", "keyCode": 229})
    tab.box.press("Shift+Enter")
    expect(tab.box).to_have_value("日本\n")
    tab.box.press("Enter")
    expect(tab[".user"]).to_have_text("日本")


def test_a_full_context_offers_to_leave_out_old_turns_and_marks_them(tab):
    for mark in "#%@":
        tab.ask(mark * (CONTEXT // 3))
    expect(tab[".error"].last).to_have_text(re.compile(f"no longer fits the context of {CONTEXT} tokens.*--context"))
    expect(tab.button("Ask in a new chat")).to_be_visible()
    tab.button("Leave out the oldest turns").click()
    expect(tab[".note"].last).to_contain_text("tok/s")
    tab.page.reload()
    expect(tab[".text"].last).to_have_text("Fine.")
    expect(tab[".turn:has(.left-out-mark:visible) .user"]).to_have_text(["#" * (CONTEXT // 3)])


def test_an_answer_that_fills_the_context_goes_on_without_the_old_turns(tab, site):
    tab.ask("%" * (CONTEXT // 2))
    site.says("@" * CONTEXT)
    tab.ask("more")
    expect(tab[".error"].last).to_contain_text("cut off where it filled the context")
    site.says("!")
    tab.button("Leave out the oldest turns").click()
    expect(tab[".text"].last).to_have_text(re.compile("^@+!$"), use_inner_text=True)
    expect(tab[".left-out"]).to_have_count(1)


def test_a_message_that_can_never_fit_is_kept_and_does_not_block_the_chat(tab):
    tab.ask("#" * 2000)
    expect(tab[".error"]).to_contain_text("This message does not fit")
    expect(tab.button("Leave out the oldest turns")).to_have_count(0)
    tab.ask("why")
    assert said(tab.requests[-1]) == ["why"]
    expect(tab[".left-out .user"]).to_have_text("#" * 2000)


def test_a_phone_has_a_wide_box_and_never_scrolls_sideways(open_tab):
    tab = open_tab(**PHONE)
    tab.hold_answers()
    tab.box.fill("w" * 300)
    tab.box.press("Enter")
    expect(tab.box).to_have_value("w" * 300 + "\n")
    tab.button("Send").tap()
    tab.feed(content=f"```\n{'c' * 300}\n```\n\n|{'a' * 300}|\n|-|\n\n{'t' * 300}")
    expect(tab[".text table"]).to_be_visible()
    assert tab.box.bounding_box()["width"] > 0.85 * PHONE["viewport"]["width"]
    expect(tab.button("Stop")).to_be_in_viewport(ratio=1)
    for view, selector in ("Chats", "#chats"), ("Engine", "#engine"), ("Chat", "#messages"):
        tab.button(view).tap()
        expect(tab[selector]).to_be_visible()
        assert tab[selector].evaluate("element => element.scrollWidth") <= PHONE["viewport"]["width"]


def test_every_control_has_a_name(tab):
    tab.ask("why")
    tab.button("Settings").click()
    lines = tab["body"].aria_snapshot().splitlines()
    roles = "button|textbox|spinbutton|combobox|checkbox|progressbar|application|dialog|navigation|log"
    controls = [line for line in lines if re.match(rf"\s*- '?({roles})\b", line)]
    assert len(controls) > 25
    assert [line for line in controls if not re.match(r"\s*- '?\w+ \"", line)] == []
