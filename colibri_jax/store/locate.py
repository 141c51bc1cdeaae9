"""From what a user calls a model to its store. This tells the kind of model; `locating/` handles each kind."""

import difflib
import os
from pathlib import Path

from colibri_jax.errors import ModelError
from colibri_jax.models.abilities import refusal
from colibri_jax.models.stacks.registry import TOWERS, tower_name
from colibri_jax.notation.urls import is_url
from colibri_jax.settings.fields import ColdDir, expand, suggestion
from colibri_jax.settings.mixes import canonical_mix
from colibri_jax.settings.schema import KEPT_DOWNLOAD_BYTES, NO_VISION, Settings
from colibri_jax.store.disks.cold_folders import Disks
from colibri_jax.store.download.gguf_tags import mmproj_file
from colibri_jax.store.download.hub_names import HubName, names_the_hub, parse_hub_name
from colibri_jax.store.download.origin import Origin
from colibri_jax.store.locating.assembled import Where, locate_pipeline, locate_tower
from colibri_jax.store.locating.layout import on_disks
from colibri_jax.store.locating.local import (
    locate_folder,
    locate_gguf,
    locate_local_language_model,
    locate_local_predictor,
    locate_store,
)
from colibri_jax.store.locating.located import Located
from colibri_jax.store.locating.offline import locate_offline
from colibri_jax.store.locating.places import IN_PLACE, location_tag, place_of_hub_name
from colibri_jax.store.locating.refusals import refuse_in_place
from colibri_jax.store.locating.remote import (
    locate_language_model_on_hub,
    locate_on_hub,
    locate_predictor_on_hub,
    locate_url,
)
from colibri_jax.store.manifest import is_store
from colibri_jax.store.outline import Outline
from colibri_jax.store.recipes import Recipe, recipes
from colibri_jax.store.sources.folder_layouts import MARKERS, is_decoder_embedder, is_model_folder
from colibri_jax.store.sources.pipelines import PIPELINE_INDEX
from colibri_jax.store.sources.towers import NoTowerError
from colibri_jax.store.store import Store

__all__ = [
    "Located",
    "Where",
    "cold_folder",
    "locate",
    "locate_predictor",
    "locate_recipe",
    "locate_vision",
    "locate_with",
    "vision_source",
]


def locate_with(
    model: str | os.PathLike[str], settings: Settings, *, to_plan: bool = False, whole: bool = False
) -> Located:
    if settings.denoiser:
        return _with_denoiser(model, settings.denoiser, settings, whole)
    located = locate(
        model,
        settings.cold_dir,
        settings.quantize,
        to_plan=to_plan,
        in_place=settings.in_place,
        keep_download=settings.keep_download,
        mirror=settings.mirror,
        whole=whole,
    )
    if settings.as_language_model and located.outline.config.is_encoder:
        return _as_language_model(model, located.outline, settings, whole)
    return located


def locate(
    model: str | os.PathLike[str],
    cold_dir: ColdDir | None = None,
    quantize: str | None = None,
    *,
    to_plan: bool = False,
    in_place: bool = False,
    keep_download: int = KEPT_DOWNLOAD_BYTES,
    mirror: bool = False,
    whole: bool = False,
) -> Located:
    """Find a Hugging Face name, a recipe, a folder of safetensors, a GGUF, a store or a store's URL.

    `to_plan` needs no weights, and for a recipe no network. With `whole`, opening also fetches every block, and lays a
    store that exists out anew.
    """
    quantize = None if quantize is None else canonical_mix(quantize)
    if not os.fspath(model):
        raise ModelError("The model's name is empty. Pass a Hugging Face name, a GGUF file, a folder or a store.")
    cold = Disks.of(cold_dir, mirror)
    if is_url(model):
        origin = Origin(str(model))
        located = locate_url(origin, cold, quantize, in_place, whole)
        if located.outline.tables:
            raise ModelError(
                f"{origin.name} has the table {located.outline.tables[0].name}, whose rows each token reads at random, "
                "so it cannot run from a URL. Copy the store's folder to this machine, and pass that."
            )
        return located
    found = _find(model, cold, bool(cold_dir), quantize, to_plan, in_place, keep_download)
    return on_disks(found, cold, whole)


def locate_recipe(recipe: Recipe, settings: Settings) -> Located:
    """To plan it. Unlike its short name, this is never taken for a path."""
    cold, name = Disks.of(settings.cold_dir, settings.mirror), parse_hub_name(recipe.source)
    assert name
    refuse_in_place(name, settings.in_place)
    return on_disks(locate_offline(name, cold, settings.quantize, settings.keep_download), cold, whole=False)


def locate_predictor(model: str | os.PathLike[str], settings: Settings, quantize: str | None, to_plan: bool) -> Located:
    """The MTP layer of a model that `locate` has found. It gets a store of its own, from the model's source."""
    cold, path = Disks.of(settings.cold_dir, settings.mirror), expand(model).absolute()
    if not is_url(model):
        if isinstance(model, str) and (name := _hub_name(model, cold, settings.quantize)):
            return on_disks(locate_predictor_on_hub(name, cold, quantize), cold, whole=False)
        if path.is_file() or is_model_folder(path):
            source = path.parent if path.name in MARKERS else path
            return on_disks(locate_local_predictor(source, cold, quantize, to_plan), cold, whole=False)
    raise ModelError(
        "The model is a store, which holds no MTP layer. Pass the model that it was made from, or pass the layer's own "
        "file or store as the draft."
    )


def vision_source(model: str | os.PathLike[str], located: Located, settings: Settings) -> Where | NoTowerError:
    """Where a model's vision tower would be, or why it has none. The Hub is not asked."""
    outline, cold = located.outline, Disks.of(settings.cold_dir, settings.mirror)
    if settings.vision == NO_VISION:
        return NoTowerError(f"The setting vision is {NO_VISION}.")
    if not tower_name(outline.family, outline.config.vocabulary):
        return NoTowerError(f"Only these families have a vision tower here: {', '.join(TOWERS)}.")
    if settings.vision:
        return _place_of_part(settings.vision, cold, "vision")
    store = located.store
    if not store and is_store(given := expand(model)) and not is_model_folder(given):  # It is yet to be copied.
        store = Store(given)
    location = store.manifest.source.location if store else os.fspath(model)
    cure = "Give --vision its mmproj file."
    if is_url(location):
        return NoTowerError(f"A store at a URL holds no vision tower. {cure}")
    if name := _hub_name(location, cold, settings.quantize):
        is_possible = name.path or name.tag or outline.config.is_multimodal
        return name if is_possible else NoTowerError("Its config describes no vision tower.")
    path = expand(location).absolute()
    is_gone = not path.exists() and path.suffix != ".gguf"  # The tower's store may still be there.
    if path.name in MARKERS or path.is_dir() or is_gone:
        folder = (path.parent if path.name in MARKERS else path).resolve()
        return folder if outline.config.is_multimodal else NoTowerError("Its config describes no vision tower.")
    if beside := mmproj_file(path.name, [file.name for file in path.parent.glob("*.gguf")]):
        return path.parent.resolve() / beside
    if outline.config.is_multimodal:  # Ollama's files hold their towers.
        return path.parent.resolve() / path.name
    return NoTowerError(f"No mmproj file beside {path} goes with it. {cure}")


def locate_vision(source: Where | NoTowerError, settings: Settings) -> Located:
    """A vision tower gets a store of its own."""
    if isinstance(source, NoTowerError):
        raise source
    cold = Disks.of(settings.cold_dir, settings.mirror)
    return on_disks(locate_tower(source, cold), cold, whole=False)


def cold_folder(cold_dir: ColdDir | None) -> Path:
    """The cold folder for files that are neither striped nor mirrored."""
    return Disks.of(cold_dir).writable


def _find(
    model: str | os.PathLike[str],
    cold: Disks,
    has_cold_dir: bool,
    quantize: str | None,
    to_plan: bool,
    in_place: bool,
    keep_download: int,
) -> Located:
    """Tell which kind of model a name or a path is. With `has_cold_dir`, a store elsewhere is copied into it."""
    path = expand(model).absolute()
    if cold.mirror and Path(os.path.realpath(path.parent)) in cold.folders:
        home = cold.home(path.name)
        if is_store(home):
            path = home  # One mirror stands for all, even if it is gone.
    try:
        if isinstance(model, str) and (name := _hub_name(model, cold, quantize)):
            refuse_in_place(name, in_place)
            is_offline = to_plan and model.lower() in recipes()
            return (locate_offline if is_offline else locate_on_hub)(name, cold, quantize, keep_download)
        if in_place and path.is_file() and path.name not in (*MARKERS, PIPELINE_INDEX):
            return locate_gguf(path.parent.resolve() / path.name, cold, quantize, in_place=True)
        if path.exists():
            refuse_in_place(path, in_place and not (is_store(path) and Store(path).original))
        if pipeline := _pipeline_folder(path):
            return locate_pipeline(pipeline, None, cold, quantize, keep_download)
        if is_store(path) and not is_model_folder(path):
            return locate_store(Store(path.resolve()), cold if has_cold_dir else None, quantize)
        if path.is_dir():
            return locate_folder(path.resolve(), cold, quantize, to_plan)
        if path.name in MARKERS and path.is_file():
            return locate_folder(path.parent.resolve(), cold, quantize, to_plan)
        if path.is_file():
            return locate_gguf(path.parent.resolve() / path.name, cold, quantize)
        raise _not_found(os.fspath(model), path, cold)
    except OSError as error:
        raise ModelError(f"Cannot examine {error.filename or path}: {error.strerror}. Check the path.") from error


def _as_language_model(model: str | os.PathLike[str], encoder: Outline, settings: Settings, whole: bool) -> Located:
    """It gets a store of its own, from the embedder's source."""
    cold, path = Disks.of(settings.cold_dir, settings.mirror), expand(model).absolute()
    if is_decoder_embedder(encoder.family) and not is_url(model):
        if isinstance(model, str) and (name := _hub_name(model, cold, settings.quantize)):
            located = locate_language_model_on_hub(name, cold, settings.quantize, settings.keep_download)
            return on_disks(located, cold, whole)
        if path.is_file() or is_model_folder(path):
            source = path.parent if path.name in MARKERS else path
            located = locate_local_language_model(source, cold, settings.quantize, settings.in_place)
            return on_disks(located, cold, whole)
    raise refusal(encoder.name, encoder.config, "generate")


def _with_denoiser(model: str | os.PathLike[str], denoiser: str, settings: Settings, whole: bool) -> Located:
    cold = Disks.of(settings.cold_dir, settings.mirror)
    refuse_in_place(os.fspath(model), settings.in_place)
    name = _hub_name(model, cold, settings.quantize) if isinstance(model, str) and not is_url(model) else None
    if not (pipeline := name or _pipeline_folder(expand(model).absolute())):
        raise ModelError(f"denoiser is for a folder of diffusers, and {model} has no {PIPELINE_INDEX}. Leave it out.")
    gguf = _place_of_part(denoiser, cold, "denoiser")
    return on_disks(locate_pipeline(pipeline, gguf, cold, settings.quantize, settings.keep_download), cold, whole)


def _pipeline_folder(path: Path) -> Path | None:
    folder = path.parent if path.name == PIPELINE_INDEX else path
    return folder.resolve() if (folder / PIPELINE_INDEX).is_file() else None


def _place_of_part(name: str, cold: Disks, setting: str) -> Where:
    if on_hub := _hub_name(name, cold, None):
        return on_hub
    if not (path := expand(name).absolute()).exists():
        raise ModelError(f"{setting}: there is no file {path}. Pass a GGUF, or a Hugging Face name with its tag.")
    return path.parent.resolve() / path.name


def _hub_name(model: str, cold: Disks, quantize: str | None) -> HubName | None:
    """A path that exists always wins. So does one in a folder that exists, unless that name was imported before."""
    if os.path.exists(expand(model)):  # noqa: PTH110 (It never raises, and a pasted address may be too long a path.)
        return None
    if recipe := recipes().get(model.lower()):
        return parse_hub_name(recipe.source)
    name = parse_hub_name(model)
    if name is None or names_the_hub(model) or is_store(place_of_hub_name(cold, name, quantize)):
        return name
    return None if Path(name.repo).parent.is_dir() else name


def _not_found(model: str, path: Path, cold: Disks) -> ModelError:
    if path.exists():
        return ModelError(f"{path} is neither a regular file nor a folder. Pass a GGUF file, a folder or a store.")
    names = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    tag = location_tag(os.path.realpath(path))
    stores = (store for folder in cold.folders for store in folder.glob(f"*-{tag}"))
    standalone = [store for store in stores if not store.name.endswith(f"-{IN_PLACE}-{tag}")]
    if standalone:
        cure = f"The store that was made from it is still there: pass {min(standalone)}."
    elif close := difflib.get_close_matches(path.name, names, n=1):
        cure = f"Did you mean {path.with_name(close[0])}?"
    elif recipe := suggestion(model.lower(), recipes()):
        cure = f"{recipe.strip()} `colibri models` lists the short names."
    else:
        cure = "Pass a GGUF file, a folder of safetensors, a store, or a Hugging Face name such as owner/model."
    if not names_the_hub(model) and parse_hub_name(model):
        cure += f" To take it as a Hugging Face name, write hf.co/{model}."
    return ModelError(f"There is no file or folder {path}. {cure}")
