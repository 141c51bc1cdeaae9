"""A tiny random Laya, laid out as the published one is. Making it takes neither torch nor transformers."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

CORPUS = (
    "choice score noul question: level 0 1 2 false: no, the statement does not hold true: yes, the statement holds "
    "Which team should take this ticket? How urgent is it? Is the customer angry? billing support sales money "
    "I was charged twice for my order and I want a refund today. The app crashes when I log in. low medium high"
)
ENCODER = {
    "model_type": "modernbert",
    "architectures": ["ModernBertForMaskedLM"],
    "hidden_size": 128,  # So the head's layers have two heads of attention, and the body's four.
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
    "local_attention": 16,
    "global_attn_every_n_layers": 2,
    "global_rope_theta": 500.0,
    "local_rope_theta": 40.0,
    "norm_eps": 1e-2,
}
AGENT = {
    "encoder": "answerdotai/ModernBERT-large",
    "head_layers": 2,
    "max_len": 512,
    "head_max_len": 192,
    "act_costs": {"escalate": 0.5},
    "temperature": [1.6, 0.7, 2.5],
    "temperature_by_options": {"choice:2": 3.1, "choice:3-5": 0.8, "choice:11+": 0.1, "score:6-10": 9.0, "noul:2": 1.3},
}
_ENGLISH = {"unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "pad": "[PAD]", "mask": "[MASK]"}
_MULTILINGUAL = {"unk": "<unk>", "cls": "<bos>", "sep": "<eos>", "pad": "<pad>", "mask": "<mask>"}


def save_laya(folder, *, multilingual=False, dtype=np.float32, encoder=None, **agent):
    """`multilingual` is for a tokenizer like mmBERT's. The other arguments change the two configs."""
    folder, agent = Path(folder), AGENT | agent
    ids = {"vocab_size": _save_tokenizer(folder / "tokenizer", multilingual), "pad_token_id": 3}
    ids |= {"cls_token_id": 1, "bos_token_id": 1, "sep_token_id": 2, "eos_token_id": 2}
    encoder, random = ENCODER | ids | (encoder or {}), np.random.default_rng(0)
    write_json(folder / "encoder/config.json", encoder)
    write_json(folder / "rl_agent_config.json", agent)
    tensors = {name: _drawn(name, shape, random).astype(dtype) for name, shape in _shapes(encoder, agent).items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def _drawn(name, shape, random):
    noise = random.standard_normal(shape, np.float32)
    if len(shape) == 1:
        return 0.2 * noise + name.endswith("weight")
    gain = {"scorer.3.weight": 4, "type_emb.weight": 4}.get(name, 1.5 if "Wqkv" in name or "in_proj" in name else 1)
    return noise * gain * shape[1] ** -0.5


def _shapes(encoder, agent):
    width, hidden = encoder["hidden_size"], encoder["intermediate_size"]
    plain = {"embeddings.tok_embeddings": (encoder["vocab_size"], width), "embeddings.norm": (width,)}
    plain["final_norm"] = (width,)
    for layer in range(encoder["num_hidden_layers"]):
        own = {"attn.Wqkv": (3 * width, width), "attn.Wo": (width, width), "mlp_norm": (width,)}
        own |= {"mlp.Wi": (2 * hidden, width), "mlp.Wo": (width, hidden)} | ({"attn_norm": (width,)} if layer else {})
        plain |= {f"layers.{layer}.{name}": shape for name, shape in own.items()}
    biased = {"scorer.0.": (width,), "scorer.1.": (width, width), "scorer.3.": (1, width)}
    biased |= {"act_head.0.": (256, width + 4), "act_head.2.": (2, 256)}
    for layer in range(agent["head_layers"]):
        own = {"self_attn.in_proj_": (3 * width, width), "self_attn.out_proj.": (width, width), "norm1.": (width,)}
        own |= {"linear1.": (4 * width, width), "linear2.": (width, 4 * width), "norm2.": (width,)}
        biased |= {f"head.layers.{layer}.{name}": shape for name, shape in own.items()}
    shapes = {f"encoder.{name}.weight": shape for name, shape in plain.items()}
    for name, shape in biased.items():
        shapes |= {f"{name}weight": shape, f"{name}bias": shape[:1]}
    return shapes | {"type_emb.weight": (3, width), "temperature": (3,)}


def _save_tokenizer(folder, multilingual):
    """Gives the size of its vocabulary."""
    named = _MULTILINGUAL if multilingual else _ENGLISH
    specials = [AddedToken(token, special=True, lstrip=role == "mask") for role, token in named.items()]
    if multilingual:
        tokenizer, alphabet = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True)), list(map(chr, range(33, 256)))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    else:
        tokenizer, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
        tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(special_tokens=specials, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.post_processor = processors.BertProcessing((named["sep"], 2), (named["cls"], 1))
    config = {f"{role}_token": token for role, token in named.items()} | {"tokenizer_class": "PreTrainedTokenizerFast"}
    write_json(folder / "tokenizer_config.json", config)
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer.get_vocab_size()
