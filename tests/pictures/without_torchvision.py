"""Those of transformers' processors that import torchvision, with Pillow and torch in its place."""

import functools
import importlib.util
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import image_processing_backends as backends


class _Backend(backends.PilBackend):
    def process_image(self, *arguments, **options):
        return torch.tensor(super().process_image(*arguments, **options))

    def resize(self, images, size, resample):
        pictures = (Image.fromarray(each.permute(1, 2, 0).numpy()) for each in images)
        scaled = np.stack([each.resize((int(size.width), int(size.height)), resample) for each in pictures])
        return torch.tensor(scaled).permute(0, 3, 1, 2)

    def normalize(self, images, mean, std):
        mean, std = (images.new_tensor(each).reshape(-1, 1, 1) for each in (mean, std))
        return ((images - mean) / std).float()


def _resize(image, size, interpolation, antialias=True):
    if image.ndim > 3:
        return torch.stack([_resize(each, size, interpolation) for each in image])
    scaled = Image.fromarray(image.permute(1, 2, 0).numpy()).resize(tuple(size)[::-1], interpolation)
    return torch.tensor(np.asarray(scaled)).permute(2, 0, 1)


class _TorchBackend(backends.TorchvisionBackend):
    """For processors that leave padding and rescaling to their backend."""

    def normalize(self, images, mean, std, inplace=False):
        return (images - mean.reshape(-1, 1, 1)) / std.reshape(-1, 1, 1)

    def convert_to_rgb(self, image, input_data_format=None):
        return image

    def resize(self, image, size, resample):
        return _resize(image, (size.height, size.width), resample)

    def pad(self, *arguments, **options):
        def pad(images, padding, fill, padding_mode):
            left, top, right, bottom = padding
            return torch.nn.functional.pad(images, (left, right, top, bottom), padding_mode, fill)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(backends, "tvF", SimpleNamespace(pad=pad), raising=False)
            return super().pad(*arguments, **options)


def _pad(images, padding, fill):
    left, top, right, bottom = map(int, padding)
    assert not any(fill)
    return torch.nn.functional.pad(images, (left, right, top, bottom))


def _own_copy(name, stand_ins, backend=_Backend):
    """Of a module in `transformers.models`. No other module sees what stands in for its imports."""
    spec = importlib.util.find_spec(f"transformers.models.{name}")
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        for each, stand_in in (stand_ins | {spec.name: module}).items():
            patch.setitem(sys.modules, each, stand_in)
        patch.setattr(backends, "TorchvisionBackend", backend)
        spec.loader.exec_module(module)
    return module


@functools.cache
def llama4_images():
    """The module of its image processor, which has no twin for Pillow."""
    transforms = SimpleNamespace(functional=SimpleNamespace(pad=_pad))
    return _own_copy("llama4.image_processing_llama4", {"torchvision.transforms.v2": transforms})


def image_processor(model_type, class_name, **settings):
    """Of a model that has no twin for Pillow. Sizes, padding and the order of patches stay transformers' code."""
    functional = SimpleNamespace(resize=_resize, InterpolationMode=int)
    functional.pil_to_tensor = lambda image: torch.tensor(np.asarray(image)).permute(2, 0, 1)
    stand_ins = {"torchvision.transforms.v2": SimpleNamespace(functional=functional)}
    module = _own_copy(f"{model_type}.image_processing_{model_type}", stand_ins, _TorchBackend)
    return getattr(module, class_name)(**settings)


@functools.cache
def pixtral_processor():
    """It imports one function from the image processor for torchvision, which that for Pillow has too."""
    twin = importlib.import_module("transformers.models.pixtral.image_processing_pil_pixtral")
    stand_ins = {"transformers.models.pixtral.image_processing_pixtral": twin}
    return _own_copy("pixtral.processing_pixtral", stand_ins).PixtralProcessor
