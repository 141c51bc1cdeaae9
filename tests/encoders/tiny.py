"""Tiny random embedders and rerankers, as sentence-transformers saves them and as llama.cpp lays them out."""

import json
import string
from pathlib import Path

import gguf
import numpy as np
import tokenizers
from safetensors.numpy import load_file

from tests import tiny

SPECIALS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
WORDS = ["the", "bird", "disk", "memory", "query", "passage", "is", "fast", "slow", "of", "and"]
LETTERS = string.ascii_letters + string.digits
VOCABULARY = [*SPECIALS, *WORDS, *LETTERS, *string.punctuation, *(f"##{letter}" for letter in LETTERS)]
TEXTS = [
    "the bird is fast",
    "",
    "Memory, and the DISK: 12 of 34! Ünknown 日本",
    "the disk is slow and the memory is fast [SEP] " * 9,
    "x",
    "the memory of the bird " * 4,
]

_SHAPE = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 130,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
_DECODER = {"num_key_value_heads": 2, "rms_norm_eps": 1e-5}
SHAPES = {
    "bert": {"layer_norm_eps": 1e-3},
    "xlm-roberta": {"type_vocab_size": 1, "hidden_act": "gelu_new"},
    "roberta": {"type_vocab_size": 1},
    "modernbert": {"local_attention": 16, "global_attn_every_n_layers": 2, "cls_token_id": 0, "sep_token_id": 2},
    "qwen3": _DECODER | {"head_dim": 24},
    "qwen2": _DECODER,
    "llama": _DECODER,
    "mistral": _DECODER | {"sliding_window": 20},
}
DECODERS = ("qwen3", "qwen2", "llama", "mistral")
PROMPTS = {"query": "query: ", "passage": "passage: "}


def save_embedder(folder, model_type="bert", *, pooling=None, dense=(), normalize=True, settings=None, **config):
    """Gives the `SentenceTransformer` that reads the folder. `dense` has the widths of further layers."""
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    folder, settings = Path(folder), {"prompts": PROMPTS} | (settings or {})
    _save_body(folder, model_type, transformers.AutoModel.from_config, config)
    body = modules.Transformer(str(folder), max_seq_length=128)
    pooling = pooling or ("lasttoken" if model_type in DECODERS else "mean")
    stack = [body, modules.Pooling(body.get_embedding_dimension(), pooling, settings.pop("include_prompt", True))]
    torch.manual_seed(0)
    for width in dense:
        stack.append(modules.Dense(stack[-1].get_embedding_dimension(), width))
    stack += [modules.Normalize()] * normalize
    SentenceTransformer(modules=stack, device="cpu", **settings).save(str(folder), create_model_card=False)
    return SentenceTransformer(str(folder), device="cpu")


def save_reranker(folder, model_type="bert", **config):
    """Gives the `CrossEncoder` that reads the folder."""
    import transformers
    from sentence_transformers import CrossEncoder

    build = transformers.AutoModelForSequenceClassification.from_config
    _save_body(Path(folder), model_type, build, {"num_labels": 1} | config)
    return CrossEncoder(str(folder), device="cpu")


def save_tokenizer(folder, has_types=True):
    """WordPiece, in which most words fall into letters."""
    import transformers

    ids = {token: index for index, token in enumerate(VOCABULARY)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token="[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.decoder = tokenizers.decoders.WordPiece()
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    names = dict(zip(("cls_token", "pad_token", "sep_token", "unk_token", "mask_token"), SPECIALS, strict=True))
    inputs = ["input_ids", *["token_type_ids"] * has_types, "attention_mask"]
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_max_length=128, model_input_names=inputs, **names
    )
    wrapped.save_pretrained(folder)


def save_gguf(folder, path, architecture, pooling=None, without=()):
    """With no tokenizer. The `gguf` package names the tensors, as it does for llama.cpp's converter."""
    config = json.loads((Path(folder) / "config.json").read_text())
    layers, skipped = config["num_hidden_layers"], 2 * (config["model_type"] == "xlm-roberta")
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"] - skipped)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    if pooling:
        writer.add_pooling_type(gguf.PoolingType[pooling])
    _add_own_keys(writer, config)
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, layers)
    for name, values in load_file(Path(folder) / "model.safetensors").items():
        name = name.removeprefix("roberta.").removeprefix("bert.").removeprefix("model.")
        name = name.replace("classifier.", "classifier.out_proj.") if name.count(".") == 1 else name
        if not name.startswith(("pooler.", *without)):
            found = (names.get_name(prefix + name, (".weight", ".bias")) for prefix in ("", "model."))
            writer.add_tensor(next(filter(None, found)), values[skipped:] if "position_emb" in name else values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def cosines(first, second):
    first, second = np.asarray(first), np.asarray(second)
    return (first * second).sum(-1) / np.linalg.norm(first, axis=-1) / np.linalg.norm(second, axis=-1)


def _save_body(folder, model_type, build, config):
    def centre_norms_on_one(model, random):
        for name, parameter in model.named_parameters():
            parameter += name.endswith("LayerNorm.weight")

    tiny.save_random(folder, model_type, _SHAPE | SHAPES[model_type] | config, build=build, adjust=centre_norms_on_one)
    for name in "tokenizer.json", "tokenizer_config.json":
        (folder / name).unlink(missing_ok=True)
    save_tokenizer(folder, has_types=model_type == "bert")


def _add_own_keys(writer, config):
    if config["model_type"] in DECODERS:
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_key_length(config["head_dim"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
        return
    writer.add_causal_attention(False)
    writer.add_layer_norm_eps(config.get("norm_eps") or config["layer_norm_eps"])
    if config["model_type"] == "modernbert":
        writer.add_sliding_window(config["local_attention"])
        writer.add_sliding_window_pattern(config["layer_types"].index("full_attention", 1))
        writer.add_rope_freq_base(config["rope_parameters"]["full_attention"]["rope_theta"])
        writer.add_uint32("modern-bert.classifier.pooling_type", {"mean": 1, "cls": 2}[config["classifier_pooling"]])
