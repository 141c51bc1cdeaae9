import json

from colibri_jax.cli import process
from colibri_jax.cli.main import main
from colibri_jax.models.registry import FAMILIES
from colibri_jax.store import recipes
from colibri_jax.store.download.hub_names import parse_hub_name
from tests.store.probes import ROOT

# No model of this type is known to be published. Granite 4 has its shared expert, under another type.
UNPUBLISHED = {"granitemoeshared"}


def test_each_family_has_a_recipe_that_can_be_typed():
    assert recipes.FILE.read_bytes() == (ROOT / "checkpoints/recipes.toml").read_bytes()
    assert {recipe.family for recipe in recipes.language_recipes().values()} == FAMILIES.keys() - UNPUBLISHED
    for name, recipe in recipes.recipes().items():
        assert name == name.lower()
        assert str(parse_hub_name(recipe.source)) == recipe.source
        assert not parse_hub_name(name)


def test_models_lists_the_recipes(capsys, monkeypatch, cold):
    monkeypatch.setattr(process, "prepare_process", lambda quiet: None)
    assert main(["models", "--cold-dir", str(cold)]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:]] == list(recipes.recipes())
    assert main(["models", "--recipes", "--json"]) == 0
    assert [each["name"] for each in json.loads(capsys.readouterr().out)] == list(recipes.recipes())
