"""The page in headless Chromium, on a real server whose model says what it is told to."""

import json
import re
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.serve.running import ScriptedServer

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
KEY, CONTEXT = "secret", 512
PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}

# Answers come from `feed` in place of the server, so that a test can look at the page between two pieces.
_HELD_ANSWERS = """() => {
    const realFetch = fetch;
    window.fetch = async (path, options) => {
        if (!path.includes("completions")) return realFetch(path, options);
        return new Response(new ReadableStream({start(stream) {
            window.feed = (text) => stream.enqueue(new TextEncoder().encode(text));
            window.breakOff = () => stream.error(new TypeError("network error"));
            options.signal.onabort = () => stream.error(options.signal.reason);
        }}));
    };
}"""


class Tab:
    def __init__(self, page):
        self.page, self.requests = page, []
        self.box = page.get_by_role("textbox", name="Message", exact=True)
        page.on("request", self._note)

    def _note(self, request):
        if request.url.endswith("/chat/completions"):
            self.requests.append(request.post_data_json)

    def __getitem__(self, selector):
        return self.page.locator(selector)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text):
        self.box.fill(text)
        self.button("Send").click()

    def ask(self, text):
        self.send(text)
        self.wait()

    def wait(self):
        expect(self.button("Retry")).to_be_visible()

    def configure(self, fields):
        self.button("Settings").click()
        for label, value in fields.items():
            self["#settings"].get_by_label(label).fill(str(value))
        self.button("Save").click()

    def hold_answers(self):
        self.page.evaluate(_HELD_ANSWERS)

    def feed(self, **delta):
        self.page.evaluate("text => feed(text)", f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n")

    def end_answer(self):
        self.page.evaluate("text => feed(text)", "data: [DONE]\n\n")

    def another(self, url=None):
        """A second tab of the same browser."""
        other = Tab(self.page.context.new_page())
        other.page.goto(url or self.page.url)
        return other

    def serve_status(self, status):
        """From now on the page gets whatever the dictionary holds at the time."""
        self.page.route(re.compile("/status$"), lambda route: route.fulfill(json=status))


@pytest.fixture(scope="session")
def site(talker):
    flags = "--context", CONTEXT, "--hot-layers", 1, "--api-key", KEY, "--allow-hosts", "lan.test"
    with ScriptedServer("serve", talker, *flags, key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running, which other modules' tests must not meet."""
    if not CHROMIUM:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        expect.set_options(timeout=60_000)
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--host-resolver-rules=MAP *.test 127.0.0.1"])


@pytest.fixture
def open_tab(browser, site):
    """Each is in a browser profile of its own. The test fails on an uncaught error or a request to another host."""
    contexts, faults = [], []

    def open_one(script="", host="127.0.0.1", key=KEY, has_clock=False, **options):
        def check(request):
            if urlsplit(request.url).netloc != f"{host}:{site.port}":
                faults.append(request.url)

        contexts.append(context := browser.new_context(**options))
        context.on("request", check)
        context.on("weberror", lambda error: faults.append(error.error))
        if key:  # A new tab is blank at first, and has no storage.
            context.add_init_script(f"if (location.host) sessionStorage.setItem('colibri.key', '{key}');")
        if script:
            context.add_init_script(script)
        if has_clock:
            context.clock.install()
        opened = Tab(context.new_page())
        opened.page.goto(f"http://{host}:{site.port}")
        return opened

    site.says("Fine.")
    yield open_one
    for context in contexts:
        context.close()
    assert not faults, faults


@pytest.fixture
def tab(open_tab):
    return open_tab()
