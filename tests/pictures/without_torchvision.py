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


def _pad(images, padding, fill):
    left, top, right, bottom = map(int, padding)
    assert not any(fill)
    return torch.nn.functional.pad(images, (left, right, top, bottom))


def _own_copy(name, stand_ins):
    """Of a module in `transformers.models`. No other module sees what stands in for its imports."""
    spec = importlib.util.find_spec(f"transformers.models.{name}")
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        for each, stand_in in (stand_ins | {spec.name: module}).items():
            patch.setitem(sys.modules, each, stand_in)
        patch.setattr(backends, "TorchvisionBackend", _Backend)
        spec.loader.exec_module(module)
    return module


@functools.cache
def llama4_images():
    """The module of its image processor, which has no twin for Pillow."""
    transforms = SimpleNamespace(functional=SimpleNamespace(pad=_pad))
    return _own_copy("llama4.image_processing_llama4", {"torchvision.transforms.v2": transforms})


@functools.cache
def pixtral_processor():
    """It imports one function from the image processor for torchvision, which that for Pillow has too."""
    twin = importlib.import_module("transformers.models.pixtral.image_processing_pil_pixtral")
    stand_ins = {"transformers.models.pixtral.image_processing_pixtral": twin}
    return _own_copy("pixtral.processing_pixtral", stand_ins).PixtralProcessor
