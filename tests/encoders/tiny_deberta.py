"""Tiny random DeBERTa-v3 models, and GLiNER2 models on them, saved by their own libraries."""

import string
import warnings
from pathlib import Path

from tests import tiny
from tests.encoders.tiny_laya import CORPUS

# As in the published vocabulary, these are pieces as well as special tokens.
PIECES = [(token, 0.0) for token in ("[PAD]", "[CLS]", "[SEP]", "[UNK]")]
PIECES += [(f"▁{word}", -4.0) for word in sorted(set(CORPUS.lower().split()))]
PIECES += [
    (letter, -7.0) for letter in f"▁{string.ascii_letters}{string.digits}{string.punctuation}éüßσς日本\u0301\u0947"
]
V3 = {
    "relative_attention": True,
    "share_att_key": True,
    "position_biased_input": False,
    "norm_rel_ebd": "layer_norm",
    "pos_att_type": ["p2c", "c2p"],
    "max_relative_positions": -1,
    "type_vocab_size": 0,
}
SHAPE = V3 | {
    "vocab_size": len(PIECES) + 1,
    "hidden_size": 64,
    "pooler_hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "position_buckets": 16,
    "layer_norm_eps": 1e-2,
}


def save_deberta(folder, build=None, **config):
    """`build` makes the model of a config. Gives that model."""
    import transformers

    build = build or transformers.AutoModel.from_config
    model = tiny.save_random(folder, "deberta-v2", SHAPE | config, build=build, adjust=_centre_norms_on_one)
    for name in "tokenizer.json", "tokenizer_config.json":
        (Path(folder) / name).unlink(missing_ok=True)
    _tokenizer().save_pretrained(folder)
    return model


def save_gliner2(folder, **config):
    """Gives the package's own model, loaded from the folder."""
    import torch
    import transformers
    from gliner2 import AutoExtractor

    model = build_gliner2(transformers.DebertaV2Config(**SHAPE), _tokenizer(), **config)
    torch.manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            gain = 12 if name.startswith("classifier") and len(parameter) == 1 else 1
            parameter.normal_(0, gain * parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.2)
        _centre_norms_on_one(model, None)
    model.save_pretrained(str(folder))
    return AutoExtractor.from_pretrained(str(folder)).eval()


def build_gliner2(encoder_config, tokenizer, **config):
    from gliner2 import AutoExtractor
    from gliner2.configuration import ExtractorConfig

    with warnings.catch_warnings(action="ignore"):
        return AutoExtractor.from_config(ExtractorConfig(**config), encoder_config=encoder_config, tokenizer=tokenizer)


def _tokenizer():
    import transformers

    return transformers.DebertaV2Tokenizer(vocab=list(PIECES))


def _centre_norms_on_one(model, random):
    for name, parameter in model.named_parameters():
        parameter += name.endswith("LayerNorm.weight")
