"""Tiny models whose config.json is spelt as their makers publish it, and not as transformers saves it."""

import functools
import json

from tests import tiny


def saved_with(model_type, respell, **how):
    """A specimen's `save`. `respell` gets the saved config and the shape, and gives the config to keep."""

    def save(folder, shape):
        model = tiny.save_random(folder, model_type, tiny.SHAPE | shape, **how)
        path = folder / "config.json"
        path.write_text(json.dumps(respell(json.loads(path.read_text()), shape)))
        return functools.partial(tiny.logits_of, model)

    return save


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def with_long_memory(model, random):
    """Random weights make every head of Mamba forget within a few tokens."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter[::2] -= 4
