"""Pictures in every chat API, and the routes that make them, through the official clients and on the page."""

import base64
import io
import json

import httpx
import openai
import pytest
from PIL import Image
from playwright.sync_api import expect

import colibri_jax
from tests.pictures import tiny
from tests.serve.browsing import Tab
from tests.serve.running import Server, until, user
from tests.store.probes import ROOT

DATA, OTHER = tiny.encoded(tiny.picture(64, 96, 1)), tiny.encoded(tiny.picture(64, 96, 2))
BASE64 = base64.b64encode(DATA).decode()
URL = f"data:image/png;base64,{BASE64}"
SHORT = {"model": "colibri", "temperature": 0}
FOX = {"prompt": "A fox", "size": "96x64"}
OURS = {"seed": 3, "steps": 2, "resolution": 64}

# Pastes or drops a file, as the browser would.
_HAND_OVER = """([selector, kind, base64, name]) => {
    const transfer = new DataTransfer();
    const bytes = Uint8Array.from(atob(base64), (char) => char.charCodeAt(0));
    transfer.items.add(new File([bytes], name, {type: "image/png"}));
    const options = {bubbles: true, cancelable: true};
    const event = kind === "paste" ? new ClipboardEvent(kind, {...options, clipboardData: transfer})
        : new DragEvent(kind, {...options, dataTransfer: transfer});
    document.querySelector(selector).dispatchEvent(event);
}"""


@pytest.fixture(scope="module")
def seeing(seer_of):
    with Server("serve", seer_of("qwen3_vl").folder, "--max-tokens", 5, "--ignore-eos", "--memory", "2G") as server:
        yield server


@pytest.fixture(scope="module")
def painting(painter):
    with Server("serve", painter[0]) as server:
        yield server


@pytest.fixture(scope="module")
def wanted(painter):
    with colibri_jax.load(painter[0]) as model:
        return [model.generate_image(**FOX, **OURS | more) for more in ({}, {"seed": 4}, {"images": [DATA, OTHER]})]


@pytest.fixture
def tab_on(browser):
    def open_tab(server):
        (page := context.new_page()).goto(server.url)
        return Tab(page)

    context, faults = browser.new_context(), []
    context.on("weberror", lambda error: faults.append(error.error))
    yield open_tab
    context.close()
    assert not faults


def asking(url=URL):
    return [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "why"}]}
    ]


def hand_over(tab, selector, kind, data, name="a.png"):
    tab.page.evaluate(_HAND_OVER, [selector, kind, base64.b64encode(data).decode(), name])


def opened(item):
    return Image.open(io.BytesIO(base64.b64decode(item.b64_json)))


def test_every_api_gives_the_librarys_answer_about_a_picture(seeing, seer_of):
    with colibri_jax.load(seer_of("qwen3_vl").folder) as model:
        answer = model.generate("why", images=DATA, max_tokens=5, ignore_eos=True)
    chat = seeing.chat(messages=asking(), max_tokens=5)
    assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == (answer.text, answer.prompt_tokens)
    parts = [{"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "why"}]
    response = seeing.openai.responses.create(input=[{"role": "user", "content": parts}], **SHORT)
    assert (response.output_text, response.usage.input_tokens_details.cached_tokens) == (
        answer.text,
        answer.prompt_tokens - 1,
    )
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}
    messages = [{"role": "user", "content": [block, {"type": "text", "text": "why"}]}]
    body = {"messages": messages, "max_tokens": 5, **SHORT}
    assert seeing.call("/v1/messages", body)[1]["content"][0]["text"] == answer.text
    assert (
        seeing.anthropic.messages.count_tokens(model="colibri", messages=messages).input_tokens == answer.prompt_tokens
    )
    greedy = {"options": {"temperature": 0, "repeat_penalty": 1}}
    said = seeing.ollama.chat("colibri", [{"role": "user", "content": "why", "images": [DATA]}], **greedy)
    generated = seeing.ollama.generate("colibri", "why", images=[DATA], **greedy)
    assert said.message.content == generated.response == answer.text
    assert seeing.ollama.generate("colibri", "and", context=generated.context).done
    tokens = seeing.call("/tokenize", {"messages": asking()})[1]["tokens"]
    assert seeing.call("/detokenize", {"tokens": tokens})[1]["prompt"].count("<|image_pad|>") == 96
    assert "vision" in seeing.ollama.show("colibri").capabilities


def test_a_screenshot_in_a_tools_result_is_read_and_a_bad_one_becomes_a_note(seeing):
    def counts(data):
        url = f"data:image/png;base64,{data}"
        call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": "1", "content": [{"type": "image_url", "image_url": {"url": url}}]}
        chat = seeing.chat(
            messages=[{"role": "user", "content": "why"}, {"role": "assistant", "tool_calls": [call]}, result]
        )
        block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
        messages = [
            {"role": "user", "content": "why"},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": [block]}],
            },
        ]
        items = [
            {"role": "user", "content": "why"},
            {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image", "image_url": url}]},
        ]
        return [
            chat.usage.prompt_tokens,
            seeing.anthropic.messages.count_tokens(model="colibri", messages=messages).input_tokens,
            seeing.openai.responses.create(input=items, **SHORT).usage.input_tokens,
        ]

    small = base64.b64encode(tiny.encoded(tiny.picture(32, 32))).decode()
    assert [large - each for large, each in zip(counts(BASE64), counts(small), strict=True)] == [96 - 16] * 3
    assert all(counts("AAAA"))
    assert all(counts(base64.b64encode(DATA[:900]).decode()))
    tiff = tiny.encoded(tiny.picture(64, 64), "TIFF", compression="tiff_adobe_deflate")
    scrambled = base64.b64encode(tiff[:8] + bytes(400) + tiff[408:]).decode()  # Only decoding shows it.
    with pytest.raises(openai.BadRequestError, match="damaged"):
        counts(scrambled)
    assert all(counts(scrambled))


def test_no_picture_is_dropped_in_silence(seeing, painting):
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}
    found = {"type": "search_result", "title": "a", "source": "b", "content": [block]}
    assert seeing.anthropic.messages.count_tokens(model="colibri", messages=user([found])).input_tokens > 96 + 30
    for server, route, name in (seeing, "/completion", "image_data"), (painting, "/v1/images/generations", "image"):
        status, answer = server.call(route, {"prompt": "A fox", name: [URL]})
        assert (status, answer["error"]["param"]) == (400, name)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("http://127.0.0.1:1/a.png", "nothing is fetched"),
        ("file:///etc/hostname", "nothing is fetched"),
        (str(ROOT / "README.md"), "not base64"),
        (URL[: len(URL) // 8 * 4 + 2], "is damaged"),
        (None, "keeps no files"),
    ],
    ids=["web", "file", "path", "cut", "none"],
)
def test_only_whole_inline_pictures_are_taken(seeing, url, words):
    with pytest.raises(openai.BadRequestError, match=words):
        seeing.chat(messages=asking(url), stream=True)


def test_a_photo_larger_than_a_text_models_body_is_read_within_the_budget(seeing):
    photo = tiny.encoded(tiny.picture(3000, 2000), "JPEG", quality=98)
    assert len(photo) > 3 << 20
    assert seeing.chat(messages=asking("data:image/jpeg;base64," + base64.b64encode(photo).decode())).usage
    assert seeing.metric("memory_peak_bytes") < 2 << 30


def test_the_client_makes_and_edits_the_librarys_pictures(painting, wanted):
    images = painting.openai.images
    made = images.generate(model="gpt-image-1", n=2, **FOX, extra_body=OURS)
    assert [opened(each).tobytes() for each in made.data] == [each.tobytes() for each in wanted[:2]]
    assert (made.size, made.data[1].seed, made.usage.output_tokens) == ("96x64", 4, 48)
    edit = images.edit(image=[("a.png", DATA), ("b.png", OTHER)], **FOX, extra_body=OURS)
    assert opened(edit.data[0]).tobytes() == wanted[2].tobytes()
    (event,) = images.generate(**FOX, stream=True, extra_body=OURS)
    assert (event.type, opened(event).tobytes()) == ("image_generation.completed", wanted[0].tobytes())
    (event,) = images.edit(image=DATA, **FOX, stream=True, output_format="jpeg", extra_body=OURS)
    assert (event.type, opened(event).format) == ("image_edit.completed", "JPEG")
    assert (
        images.generate(**FOX, response_format="url", extra_body=OURS)
        .data[0]
        .url.startswith("data:image/png;base64,iV")
    )


def test_a_form_is_read_as_curl_and_browsers_write_it(painting, wanted):
    parts = [("prompt", ("prompt.txt", b"A fox")), ("images[]", (None, DATA)), ("mask", ("", b""))]
    parts.append(("images[]", (None, b"data:image/png;base64," + base64.b64encode(OTHER))))
    answer = httpx.post(
        f"{painting.url}/v1/images/edits", data=OURS | {"size": "96x64", "n": ""}, files=parts, timeout=120
    ).json()
    assert Image.open(io.BytesIO(base64.b64decode(answer["data"][0]["b64_json"]))).tobytes() == wanted[2].tobytes()
    until(lambda: "96x64, 2 of 2 steps, seed 3" in painting.log)


def test_a_seed_of_minus_one_is_random_and_an_event_has_all_that_the_client_requires(painting):
    events = [
        next(painting.openai.images.generate(**FOX, stream=True, extra_body={"seed": -1, "steps": 1})) for _ in "ab"
    ]
    assert events[0].seed != events[1].seed
    openai.types.ImageGenCompletedEvent.model_validate(events[0].to_dict() | {"size": "auto"})


def test_a_client_that_leaves_cancels_its_picture(painting):
    cancelled = painting.metric("answers_total", outcome="cancelled")
    connection = painting.send("/v1/images/generations", FOX | {"size": "1024x1024", "steps": 250, "stream": True})
    response = connection.getresponse()
    assert any(line.startswith(b": step") and b"step 0" not in line for line in response)
    response.close()
    connection.close()
    until(lambda: not painting.call("/status")[1]["running"])
    assert "249 of 250" not in painting.log
    assert painting.metric("answers_total", outcome="cancelled") == cancelled + 1


def test_bad_requests_for_pictures_name_their_cause(painting, seeing):
    images = painting.openai.images
    for ask, words in (
        (lambda: images.generate(prompt="A fox", size="100x100"), "nearest is 96x96"),
        (lambda: images.generate(prompt="A fox", size="4096x4096", n=2), "Ask for fewer pictures"),
        (lambda: images.edit(image=b"text", **FOX), "Picture 1 is damaged"),
        (lambda: images.edit(image=DATA[:900], **FOX), "Picture 1 is damaged"),
        (lambda: images.edit(image=DATA, mask=DATA, **FOX), "mask is not supported"),
        (painting.chat, "is an image model"),
        (lambda: seeing.openai.images.generate(**FOX), "cannot make pictures"),
    ):
        with pytest.raises(openai.BadRequestError, match=words):
            ask()
    assert "takes 1 to 16" in painting.call("/v1/images/edits", FOX)[1]["error"]["message"]
    for kind in "multipart/form-data", "multipart/form-data; boundary=a":
        assert painting.call("/v1/images/edits", b"--b\r\nnonsense", {"content-type": kind})[0] == 400
    assert painting.ollama.list().models and painting.openai.models.list().data[0].abilities == ["generate_images"]


def test_the_page_sends_and_keeps_what_is_pasted_or_dropped(seeing, tab_on):
    tab = tab_on(seeing)
    expect(tab["#attached-add"]).to_be_visible()
    hand_over(tab, "#prompt", "paste", DATA)
    expect(tab["#attached-list img"]).to_have_count(1)
    hand_over(tab, "#messages", "drop", tiny.encoded(tiny.picture(2000, 400)))
    expect(tab["#attached-list img"]).to_have_count(2)
    hand_over(tab, "#messages", "drop", b"text", "<b>notes</b>.png")
    expect(tab["#attached-notice"]).to_contain_text("<b>notes</b>.png is no picture")
    tab.ask("why")
    first, second, text = tab.requests[0]["messages"][0]["content"]
    assert (first["image_url"]["url"], text["text"]) == (URL, "why")
    assert Image.open(io.BytesIO(base64.b64decode(second["image_url"]["url"].partition(",")[2]))).size == (1568, 314)
    expect(tab[".error"]).to_be_empty()
    tab.page.reload()
    expect(tab[".pictures img"]).to_have_count(2)
    tab["#import-file"].set_input_files(ROOT / "checkpoints/page-chats-v2.json")
    tab.button("Noise").click()
    expect(tab[".pictures img"]).to_have_js_property("naturalWidth", 8)
    (chat,) = json.loads((ROOT / "checkpoints/page-chats-v2.json").read_text())
    chat["turns"][0]["pictures"] = ["http://elsewhere.test/a.png"]
    tab["#import-file"].set_input_files(
        {"name": "a.json", "mimeType": "text/plain", "buffer": json.dumps([chat]).encode()}
    )
    expect(tab["#chats-notice"]).to_contain_text("Nothing was imported")


def test_the_page_of_a_text_model_says_that_it_reads_no_pictures(tab):
    hand_over(tab, "#prompt", "paste", DATA)
    expect(tab["#attached-notice"]).to_have_text("This model reads no pictures.")


def test_the_page_shows_a_picture_and_cancels_another(painting, tab_on, wanted):
    tab = tab_on(painting)
    for label, value in {"Description": "A fox", "Size": "96x64", "Seed of the picture": "3"}.items():
        tab.page.get_by_label(label).fill(value)
    tab["#paint [name=steps]"].fill("2")
    tab.button("Make").click()
    shown = base64.b64decode(tab[".made img"].get_attribute("src").partition(",")[2])
    assert Image.open(io.BytesIO(shown)).tobytes() == wanted[0].tobytes()
    tab.page.get_by_label("Size").fill("1024x1024")
    tab["#paint [name=steps]"].fill("250")
    tab.button("Make").click()
    expect(tab[".made"].last).to_contain_text("of 250")
    tab.button("Cancel").click()
    expect(tab[".made"].last).to_have_text("Stopped")
    tab.button("Edit this").click()
    expect(tab["#edited-list img"]).to_have_count(1)
