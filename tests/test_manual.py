"""The manual's links lead somewhere, its lessons' commands exist, and each setting is explained in one place."""

import argparse
import importlib
import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest
import yaml

from colibri_jax.generation.sampling import Sampling
from colibri_jax.lab.ablations.spec import read_spec
from colibri_jax.settings.schema import Serving, Settings
from colibri_jax.store.recipes import recipes

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("checkpoints/*.md")])


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.S | re.M)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_broken(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return not target.exists() or bool(anchor and anchor not in anchors(target))


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))]
    assert links
    assert [(page.name, link) for page, link in links if is_broken(page, link)] == []


def test_the_readme_lists_every_page():
    readme = prose(ROOT / "README.md")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_every_setting_has_one_row_on_the_settings_page_and_no_other_page_has_a_table_of_settings():
    tables = prose(ROOT / "docs/settings.md").partition("## Config files")[0]
    named = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (`.*?) \|", tables, re.M)))
    assert sorted(named) == sorted(each.name for kind in (Settings, Serving, Sampling) for each in fields(kind))
    assert [page.name for page in PAGES if re.search(r"^\| (setting|option) \|", prose(page), re.M)] == ["settings.md"]


@pytest.mark.parametrize("page", ["start.md", "fitting.md"])
def test_a_lessons_commands_take_their_flags_and_name_known_models(page):
    commands = re.findall(r"^(?:cat \S+ \| )?colibri (.*)", (ROOT / "docs" / page).read_text("utf-8"), re.M)
    assert commands
    for name, *words in map(shlex.split, commands):
        parser = argparse.ArgumentParser(allow_abbrev=False)
        importlib.import_module(f"colibri_jax.cli.{name}").add_flags(parser)
        assert getattr(parser.parse_args(words), "model", None) in (None, "$MODEL", *recipes())


def test_the_worked_examples_spec_is_read():
    (spec,) = re.findall(r"```yaml(.*?)```", (ROOT / "docs/fitting.md").read_text("utf-8"), re.S)
    assert read_spec(yaml.safe_load(spec)).base["model"] in recipes()
