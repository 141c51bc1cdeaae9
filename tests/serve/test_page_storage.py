"""The page keeps its chats."""

import json

from playwright.sync_api import expect

from tests.released.surface import CHECKPOINTS

SAMPLE = CHECKPOINTS / "page-chats-v1.json"
FILL_STORAGE = """() => {
    for (let size = 2 ** 23, count = 0; size >= 1; ) {
        try { localStorage.setItem(`filler${count++}`, "x".repeat(size)); } catch { size /= 2; }
    }
}"""
NO_STORAGE = "Object.defineProperty(window, 'localStorage', {get() { throw new DOMException('', 'SecurityError'); }});"


def store(tab, name, text):
    tab.page.evaluate("([name, text]) => localStorage.setItem(name, text)", [name, text])


def downloaded(tab, button):
    with tab.page.expect_download() as download:
        tab.button(button).click()
    return download.value.path()


def test_chats_and_their_drafts_outlast_new_chat_and_a_reload(tab):
    tab.ask("one")
    tab.box.fill("draft of one")
    tab.button("New chat").click()
    expect(tab.box).to_have_value("")
    tab.ask("two")
    tab.box.fill("draft of two")
    tab.page.reload()
    expect(tab["#chat-list li"]).to_have_text(["two", "one"])
    expect(tab.box).to_have_value("draft of two")
    tab.button("one").click()
    expect(tab[".user, .text"]).to_have_text(["one", "Fine."])
    expect(tab.box).to_have_value("draft of one")


def test_an_answer_goes_on_behind_another_chat_and_a_reload_keeps_what_has_come(tab):
    tab.hold_answers()
    tab.send("one")
    tab.button("New chat").click()
    tab.feed(content="Half")
    expect(tab[".turn"]).to_have_count(0)
    tab["#chat-list button"].click()
    expect(tab[".text"]).to_have_text("Half")
    tab.page.reload()
    expect(tab[".text"]).to_have_text("Half")
    expect(tab[".note"]).to_have_text("Not finished")


def test_a_chat_is_renamed_exported_and_deleted(tab):
    tab.ask("one")
    tab.button("Rename").click()
    tab["#text-field"].fill("Birds")
    tab["#text-field"].press("Enter")
    expect(tab["#title"]).to_have_text("Birds")
    assert downloaded(tab, "Export").read_text() == "# Birds\n\n## You\n\none\n\n## Answer\n\nFine.\n\n"
    tab.hold_answers()
    tab.send("two")
    tab.page.once("dialog", lambda dialog: dialog.accept())
    tab.button("Delete").click()
    expect(tab["#title"]).to_have_text("New chat")
    assert tab.page.evaluate("Object.keys(localStorage)") == []


def test_the_first_format_opens_and_what_cannot_be_read_is_left_alone(tab):
    (chat,) = json.loads(SAMPLE.read_text())
    store(tab, f"colibri.chat.{chat['id']}", json.dumps(chat))
    store(tab, "colibri.chat.newer", json.dumps(chat | {"id": "newer", "version": 99}))
    store(tab, "colibri.chat.damaged", "{")
    tab.page.reload()
    tab.button("Birds").click()
    expect(tab[".left-out .text strong"]).to_have_text("colibri")
    expect(tab["#chats-notice"]).to_contain_text("2 stored chats cannot be shown")
    assert json.loads(downloaded(tab, "Export all").read_text()) == [chat]
    tab.ask("why")
    assert (tab.requests[0]["temperature"], len(tab.requests[0]["messages"])) == (0.5, 6)
    assert tab.page.evaluate("localStorage.length") == 3


def test_an_export_is_imported_once_and_any_other_file_is_refused(tab):
    resaved = b"\xef\xbb\xbf" + SAMPLE.read_bytes().replace(b"\n", b"\r\n")
    for data, notice in (resaved, "Imported 1"), (SAMPLE.read_bytes(), "here already"), (b"[1]", "Nothing was"):
        tab["#import-file"].set_input_files({"name": "a.json", "mimeType": "application/json", "buffer": data})
        expect(tab["#chats-notice"]).to_contain_text(notice)
    expect(tab["#chat-list li"]).to_have_text(["Birds"])


def test_two_tabs_see_each_others_chats(tab):
    other = tab.another()
    tab.ask("one")
    other.ask("two")
    for each in tab, other, tab.another():
        expect(each["#chat-list li"]).to_have_text(["two", "one"])


def test_two_tabs_that_write_to_one_chat_both_keep_their_turns(tab):
    tab.ask("one")
    other = tab.another()
    tab.hold_answers()
    tab.send("slow")
    expect(other[".user"]).to_have_text(["one", "slow"])
    other.ask("quick")
    tab.feed(content="At last.")
    tab.end_answer()
    tab.wait()
    third = tab.another()
    expect(third[".text"]).to_have_text(["Fine.", "At last."])
    third.button("one").click()
    expect(third[".user"].last).to_have_text("quick")


def test_a_full_storage_is_said_and_the_chat_is_saved_once_there_is_room(tab):
    tab.page.evaluate(FILL_STORAGE)
    tab.ask("one")
    expect(tab["#storage-notice"]).to_contain_text("storage is full")
    tab.page.evaluate("localStorage.clear()")
    tab.box.fill("x")
    expect(tab["#storage-notice"]).to_be_hidden()
    tab.page.reload()
    expect(tab[".text"]).to_have_text("Fine.")


def test_without_storage_the_page_says_so_and_still_chats(open_tab):
    tab = open_tab(NO_STORAGE)
    expect(tab["#storage-notice"]).to_contain_text("does not let the page store anything")
    tab.ask("one")
    assert json.loads(downloaded(tab, "Export all").read_text())[0]["turns"][0]["answer"] == "Fine."
