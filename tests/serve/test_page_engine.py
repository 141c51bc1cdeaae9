"""What the page shows of the server: whether it is there, its figures, and the map."""

import json
import os
import re
import signal

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.serve.browsing import KEY, PHONE
from tests.serve.running import Server

STALE = re.compile("stale")
# How many pixels under the cursor have the colour of a read.
READ_PIXELS = """canvas => {
    const [map, cell] = [canvas, document.getElementById("cursor")].map(each => each.getBoundingClientRect());
    const {data} = canvas.getContext("2d").getImageData(cell.x - map.x, cell.y - map.y, cell.width, cell.height);
    return data.filter((red, at) => at % 4 === 0 && red > 180 && data[at + 2] < 120).length;
}"""


def status_of(site, layers, experts):
    rows = {"tiers": ["h" + "-" * experts] * layers, "heat": [[0] * experts for _ in range(layers)]}
    return site.call("/status")[1] | rows | {"model": "large", "reads": [[0] * (experts + 1) for _ in range(layers)]}


def show(tab, status):
    status["started_at"] += 1  # It is another server.
    tab.serve_status(status)
    expect(tab["#model"]).to_have_text(status["model"])


def pick(tab, layer, expert):
    tab.page.get_by_label("Layer", exact=True).fill(str(layer))
    tab.page.get_by_label("Expert", exact=True).fill(str(expert))


def test_the_map_counts_the_reads_that_the_trace_has(talker, tmp_path):
    """Without prefetches, each read is a miss."""
    trace = tmp_path / "trace.jsonl"
    with Server("serve", talker, "--hot-layers", 1, "--no-prefetch", "--cache-size", 0, "--trace", trace) as server:
        before = np.array(server.call("/status")[1]["reads"])
        server.chat()
        gained = np.array(server.call("/status")[1]["reads"]) - before
    traced = np.zeros_like(gained)
    for line in map(json.loads, trace.read_text().splitlines()):
        if line.get("source") == "disk" and line["role"] in ("dense", "expert"):
            traced[line["layer"], 0 if line.get("expert") is None else line["expert"] + 1] += 1
    assert gained.max() > 1
    np.testing.assert_array_equal(gained, traced)


def test_the_real_servers_figures_and_reads_are_shown(tab, site):
    tab.ask("why")
    reads = np.array(site.call("/status")[1]["reads"])[:, 1:]
    layer, expert = np.unravel_index(reads.argmax(), reads.shape)
    expect(tab["#memory-text"]).to_have_text(re.compile(r"\d+ MiB of "))
    expect(tab["#hit-rate"]).to_have_text(re.compile(r"^\d+%$"))
    pick(tab, layer, expert)
    assert reads.max() > 0
    expect(tab["#cell"]).to_have_text(re.compile(f"^Layer {layer}, expert {expert}: .* {reads.max()} since the start"))


@pytest.mark.parametrize(("layers", "experts"), [(4, 8), (90, 896)])
def test_a_read_is_marked_for_a_while_and_the_caption_keeps_up(tab, site, layers, experts):
    show(tab, status := status_of(site, layers, experts))
    pick(tab, layers - 1, experts - 1)
    expect(tab["#cell"]).to_contain_text(f"Layer {layers - 1}, expert {experts - 1}: on disk")
    expect(tab["#cursor"]).to_be_in_viewport()
    assert min(tab["#cursor"].bounding_box()[side] for side in ("width", "height")) >= 7
    assert tab["#map"].evaluate(READ_PIXELS) == 0
    status["reads"][-1][-1], status["heat"][-1][-1], status["tiers"][-1] = 5, 40, "h" * (experts + 1)
    status["at_s"] += 1
    expect(tab["#cell"]).to_contain_text("in memory, chosen by 40% of recent tokens. 5 reads just now, 5 since")
    assert tab["#map"].evaluate(READ_PIXELS) > 0
    status["at_s"] += 4
    expect(tab["#cell"]).to_contain_text("0 reads just now, 5 since")
    assert tab["#map"].evaluate(READ_PIXELS) == 0
    tab.page.get_by_label("read from disk").select_option("all")
    assert tab["#map"].evaluate(READ_PIXELS) > 0


def test_the_keyboard_reaches_every_part_of_the_map(tab, site):
    status = status_of(site, 3, 896)
    status["tiers"][2], status["reads"][2] = "-", [0]
    show(tab, status)
    for key, caption in (
        ("ArrowDown", "Layer 0, dense part: in memory"),
        ("End", "Layer 0, expert 895:"),
        ("ArrowLeft", "Layer 0, expert 894:"),
        ("ArrowDown", "Layer 1, expert 894:"),
        ("PageUp", "Layer 1, expert 862:"),
        ("ArrowDown", "Layer 2, dense part: on disk"),
        ("Escape", "Select a cell"),
    ):
        tab["#map"].press(key)
        expect(tab["#cell-spoken"]).to_contain_text(caption)


@pytest.mark.parametrize(("experts", "caption"), [(8, "Layer 1, expert 7:"), (0, "Layer 1, dense part:")])
def test_a_tap_selects_a_cell(open_tab, site, experts, caption):
    tab = open_tab(**PHONE)
    show(tab, status_of(site, 2, experts))
    tab.button("Engine").tap()
    expect(tab["#pick-layer"]).to_have_attribute("max", "1")
    box = tab["#map"].bounding_box()
    tab["#map"].tap(position={"x": box["width"] - 4, "y": box["height"] - 4})
    expect(tab["#cell"]).to_contain_text(caption)


def test_a_missing_or_wrong_key_is_said_plainly_and_the_right_one_outlasts_a_reload(open_tab):
    def enter(key):
        tab.page.get_by_label("API key").fill(key)
        tab.button("Use key").click()

    tab = open_tab(key=None)
    expect(tab["#server-notice"]).to_contain_text("This server needs an API key.")
    for wrong in "wrong", "ключ":
        enter(wrong)
        tab.ask("why")
        expect(tab[".error"].last).to_contain_text("The server did not accept that API key.")
    enter(KEY)
    expect(tab["#key-form"]).to_be_hidden()
    tab.page.reload()
    tab.button("Retry").click()
    expect(tab[".text"].last).to_have_text("Fine.")


def test_a_lost_server_is_said_plainly_and_the_page_recovers(tab):
    tab.ask("why")
    expect(tab["#state"]).to_have_text("ready")
    tab.page.context.set_offline(True)
    expect(tab["#server-notice"]).to_contain_text("The server cannot be reached.")
    expect(tab["#stale-notice"]).to_contain_text("Not live")
    expect(tab["#engine"]).to_have_class(STALE)
    tab.button("Retry").click()
    expect(tab[".error"]).to_contain_text("The server cannot be reached.")
    expect(tab[".text"]).to_have_text("Fine.")
    tab.page.context.set_offline(False)
    expect(tab["#server-notice"]).to_be_hidden()
    expect(tab["#engine"]).not_to_have_class(STALE)


def test_a_stream_that_breaks_and_a_proxys_error_are_said_plainly(tab):
    tab.page.route("**/completions", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    tab.ask("why")
    expect(tab[".error"]).to_contain_text("answered with HTTP status 502")
    tab.hold_answers()
    tab.button("Retry").click()
    tab.feed(content="Half")
    expect(tab[".text"]).to_have_text("Half")
    tab.page.evaluate("breakOff()")
    expect(tab[".error"]).to_have_text("The connection to the server ended before the answer did.")
    expect(tab.button("Continue")).to_be_visible()


def test_a_hung_server_makes_the_figures_stale_until_it_wakes(open_tab, site):
    tab = open_tab(has_clock=True)
    expect(tab["#state"]).to_have_text("ready")
    site.process.send_signal(signal.SIGSTOP)
    try:
        os.waitpid(site.process.pid, os.WUNTRACED)
        tab.page.clock.run_for(10_000)
        expect(tab["#state"]).to_have_text("not responding")
        expect(tab["#engine"]).to_have_class(STALE)
    finally:
        site.process.send_signal(signal.SIGCONT)
    expect(tab["#state"]).to_have_text("ready")
    expect(tab["#stale-notice"]).to_be_hidden()


def test_an_engine_that_hangs_behind_a_live_server_is_said(tab, site):
    show(tab, status := status_of(site, 2, 2) | {"running": 1})
    expect(tab["#state"]).to_have_text("answering")
    status["at_s"] += 61
    expect(tab["#state"]).to_have_text("no progress")
    status["generated_tokens"] += 1
    expect(tab["#state"]).to_have_text("answering")
