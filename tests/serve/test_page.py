"""The page, in headless Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.serve.running import Server, until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = '<img src="x" onerror="document.title = 1"><b>bold</b>'
COLOURS = """canvas => new Set(new Uint32Array(
    canvas.getContext("2d").getImageData(40, 30, canvas.width - 40, canvas.height - 30).data.buffer)).size"""

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        expect.set_options(timeout=60_000)
        yield browser.new_page()
        browser.close()


def ask(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_a_chat_behind_a_key_moves_the_map_and_asks_nothing_of_other_hosts(page, talker, library):
    urls, errors = [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    flags = "--hot-layers", 1, "--api-key", "secret", "--temperature", 0, "--max-tokens", 30
    with Server("serve", talker, *flags, key="secret") as server:
        page.goto(server.url)
        page.get_by_label("API key").fill("secret")
        expect(page.locator("#model")).to_have_text("talker")
        before = page.locator("#map").evaluate(COLOURS)
        ask(page, "why")
        expect(page.locator(".note")).to_contain_text("tok/s")
        assert page.locator(".text").text_content() == library.generate("why", max_tokens=30).text
        expect(page.locator("#hit-rate")).to_have_text(re.compile(r"^\d\d?%$"))
        ask(page, "and")
        expect(page.locator(".note").last).to_contain_text("prompt tokens reused")
        expect(page.locator("#memory-text")).to_have_text(re.compile(r"\d+ MiB of "))
        until(lambda: page.locator("#map").evaluate(COLOURS) > before, seconds=30)
        page.locator("#map").hover(position={"x": 400, "y": 40})
        expect(page.locator("#cell")).to_have_text(re.compile(r"layer 0, expert \d: in memory, chosen by \d+%"))
    assert not errors
    assert all(url.startswith(server.url) for url in urls)


def test_markup_from_the_user_or_the_model_stays_text(page, server):
    body = f'"response_format": {{"type": "json_object", "schema": {{"const": "{MARKUP.replace(chr(34), "")}"}}}}'
    page.route("**/chat/completions", lambda r: r.continue_(post_data=f"{{{body}, {r.request.post_data[1:]}"))
    page.goto(server.url)
    ask(page, MARKUP)
    expect(page.locator(".text")).to_contain_text(MARKUP.replace('"', ""))
    expect(page.locator(".user")).to_have_text(MARKUP)
    assert page.locator("#messages img, #messages b").count() == 0


def test_a_refusal_is_shown_and_the_question_is_kept(page, server):
    page.goto(server.url)
    ask(page, "#" * 2000)
    expect(page.locator(".error")).to_contain_text("the context is 1024")
    expect(page.get_by_label("Message")).to_have_value("#" * 2000)
