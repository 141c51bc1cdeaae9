"""A recipe's model, to plan it with no request to the Hub."""

from pathlib import Path

from colibri_jax.store.disks.cold_folders import Disks
from colibri_jax.store.download.hub_names import HubName
from colibri_jax.store.importing.building import import_bytes_of
from colibri_jax.store.importing.staging import DOWNLOAD, partial_path
from colibri_jax.store.locating.located import DOWNLOAD_BYTES, Download, Located, already_stored
from colibri_jax.store.locating.places import place_of_hub_name
from colibri_jax.store.locating.remote import locate_on_hub, to_import
from colibri_jax.store.manifest import is_store
from colibri_jax.store.progress import Progress
from colibri_jax.store.store import Store


def locate_offline(name: HubName, cold: Disks, quantize: str | None, keep_download: int) -> Located:
    """Its store, or else its files in the Hub's cache, or else the shape that is kept with the recipe."""
    if is_store(place := place_of_hub_name(cold, name, quantize)):
        return already_stored(Store(place))
    from huggingface_hub import constants

    from colibri_jax.store.download import hub
    from colibri_jax.store.shapes import shapes

    if remote := hub.find_cached(name, partial_path(place) / DOWNLOAD):
        return to_import(remote, place, cold, quantize, keep_download)
    shape = shapes()[str(name)]
    outline = shape.outline(quantize)
    if shape.download_bytes > keep_download:
        download = Download(shape.download_bytes, place.parent, shape.passing_bytes)
    else:
        download = Download(shape.download_bytes, Path(constants.HF_HUB_CACHE), shape.download_bytes)

    def open_store(progress: Progress) -> Store:
        return locate_on_hub(name, cold, quantize, keep_download).open(progress)

    import_bytes = import_bytes_of(outline, shape.transposed_values, shape.has_quantized_trunk) + DOWNLOAD_BYTES
    estimate = shape.basis if shape.is_estimated else None
    return Located(outline, place, import_bytes, open_store, download=download, estimate=estimate)
