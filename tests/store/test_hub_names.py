"""Names on the Hub, and the files of a repository that they pick. Nothing here asks a server."""

from urllib.parse import quote

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from colibri_jax.errors import ModelError
from colibri_jax.notation.urls import is_url, public_name
from colibri_jax.store.disks.cold_folders import Disks
from colibri_jax.store.download.gguf_tags import mtp_files, pick_gguf
from colibri_jax.store.download.hub_names import HubName, parse_hub_name
from colibri_jax.store.locating.places import location_tag, place_of_hub_name

words = st.sampled_from(["a", "Qwen3.5-4B", "tree", "resolve", "main", "Q4_K_M", "x_1"])
repos = st.builds("{}/{}".format, words, words | st.just("model.gguf"))
revisions = st.sampled_from(["main", "v1.0", "V1.0", "refs/pr/12", "feature/x", "c" * 40])
folders = st.lists(words | st.sampled_from(["a b", "50%41", "a@b:c", "é?#"]), min_size=1, max_size=3).map("/".join)
names = st.one_of(
    st.builds(HubName, repos, revisions, st.just("") | folders, st.just("") | words),
    st.builds(HubName, repos, revisions, folders.map("{}.gguf".format)),
)


@given(names)
def test_every_spelling_gives_the_same_name(name):
    revision, path, tag = (
        quote(name.revision, safe=""),
        name.path and f"/{quote(name.path)}",
        name.tag and f":{name.tag}",
    )
    spellings = [prefix + str(name) for prefix in ("", "hf://", "hf://models/")]
    spellings += [f"{name.repo}{path}{tag}@{name.revision}", f"hf.co/{name.repo}@{revision}{path}{tag}"]
    for route in ("resolve", "blob") if name.is_file else ("tree",):
        spellings.append(f"https://huggingface.co/{name.repo}/{route}/{revision}{path}{tag}?download=true#top")
    for spelling in spellings:
        assert parse_hub_name(spelling) == parse_hub_name(public_name(spelling)) == name
        assert not is_url(spelling)


pieces = [
    "a/b",
    "/",
    "@",
    ":",
    "..",
    "%2F",
    "%2e",
    "%00",
    "x",
    ".gguf",
    "/blob/main",
    "config.json",
    "?",
    "\n",
    "hf.co",
]


@given(st.sampled_from(["", "a/b", "hf.co/a/b", "hf://a/b/"]), st.lists(st.sampled_from(pieces), max_size=6))
@example("hf.co/a/b", ["/blob/main", "/", "%2e", "%2e", "/", "x", ".gguf"])
@example("a/b", ["@", "..", "%2F", "x"])
def test_any_text_is_refused_or_names_a_place_inside_its_repository(start, rest):
    try:
        name = parse_hub_name(start + "".join(rest))
    except ModelError:
        assert start.startswith("hf") or rest[0] == "hf.co"
        return
    if name:
        assert parse_hub_name(str(name)) == name
        assert ".." not in f"{name.revision}/{name.path}".split("/")
        assert not name.path.startswith("/")


def test_paths_and_stores_by_url_are_no_names():
    urls = [
        f"https://huggingface.co/{kind}a/b/resolve/main{end}" for kind in ("", "datasets/") for end in ("", "/store/")
    ]
    urls += ["https://hf.co.example/a/b", "https://hf.co@example.org/a/b", "s3://hf.co/a/b"]
    assert all(map(is_url, urls))
    for text in [
        *urls,
        "a/b.gguf",
        "a/b/c",
        "a/b/",
        "a/b/config.json",
        "./a/b",
        "../a/b.gguf",
        "/a/b/c.gguf",
        "~/a/b.gguf",
    ]:
        assert parse_hub_name(text) is None


@pytest.mark.parametrize("text", ["hf.co/a", "hf://datasets/a/b/c.gguf", "hf.co/a/b@x:Q4@y", "hf.co/a/b/c.gguf:Q4_0"])
def test_an_address_of_no_model_is_refused(text):
    with pytest.raises(ModelError, match=r"names no model|among Hugging Face's datasets"):
        parse_hub_name(text)


def test_stores_keep_their_released_folders(cold):
    for text, folder in [
        ("https://huggingface.co/a/B/blob/main/config.json", f"a--B-{location_tag('a/B')}"),
        ("hf.co/a/B@main:x/q4_0.gguf", f"a--B--X--Q4_0.GGUF-{location_tag('a/B:X/Q4_0.GGUF')}"),
    ]:
        assert place_of_hub_name(Disks.of(cold), parse_hub_name(text), None).name == folder


@pytest.mark.parametrize("kind", ["mtp", "eagle3", "dflash", "dspark", "DFlash"])
@pytest.mark.parametrize("form", ["{}-m-Q8_0", "Q8_0/{}-m-Q8_0-00001-of-00001", "m-{}-Q8_0", "m-Q8_0-{}", "{}/m-Q8_0"])
def test_only_its_file_name_picks_a_drafter(kind, form):
    drafter = form.format(kind) + ".gguf"
    assert pick_gguf(HubName("a/b", tag="Q8_0"), [drafter, "m-Q8_0.gguf"]) == ["m-Q8_0.gguf"]
    with pytest.raises(ModelError, match="only goes with one"):
        pick_gguf(HubName("a/b", tag="Q8_0"), [drafter, "m-Q4_0.gguf"])
    assert pick_gguf(HubName("a/b", path=drafter), [drafter]) == [drafter]


def test_a_model_may_have_its_drafter_in_its_name():
    files = ["m-MTP-Q4_0.gguf", "m-MTP-Q8_0.gguf", "mtp-m-F16.gguf"]
    assert pick_gguf(HubName("a/b", tag="Q4_0"), files) == files[:1]
    with pytest.raises(ModelError, match="only goes with one"):
        pick_gguf(HubName("a/b", tag="F16"), files[2:])


def test_the_mtp_file_is_the_models_own_and_the_nearest():
    split = [f"BF16/mtp-big-BF16-0000{part}-of-00002.gguf" for part in (1, 2)]
    expected = {
        "big-Q4_0.gguf": ["MTP/mtp-big-Q4_0.gguf"],
        "big-UD-Q4_K_XL.gguf": ["MTP/mtp-big-Q4_0.gguf"],
        "big-Q7_0.gguf": ["mtp-big-Q8_0.gguf"],
        "BF16/big-BF16.gguf": split,
        "small-Q4_0.gguf": [],
    }
    files = [*expected, *split, "MTP/mtp-big-Q4_0.gguf", "mtp-big-Q8_0.gguf", "eagle3-small-MTP-Q4_0.gguf"]
    assert {model: mtp_files(model, files) for model in expected} == expected
