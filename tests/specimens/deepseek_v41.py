"""DeepSeek V4.1, written as DeepSeek publishes it. Its oracle is `tests/models/plain_deepseek_v41.py`."""

import numpy as np
from tokenizers import Tokenizer

from tests import tiny
from tests.models import plain_deepseek_v41 as plain
from tests.models.published import Published, under
from tests.specimens import Specimen
from tests.specimens.deepseek_v4 import DTYPES, FIRST, FLASH, FP8, SECOND, layer_tensors, random_fp4, scaled, write

QUANTIZATION = FP8 | {"weight_block_size": [32, 32], "expert_dtype": "fp4"}
NAMES = {"model_type": "deepseek_v41", "architectures": ["DeepseekV41ForCausalLM"]}


def _layer_shapes(config, layer):
    width, head, streams = config["hidden_size"], config["head_dim"], config["hc_mult"]
    queries, ranks = config["num_attention_heads"] * head, config["o_groups"] * config["o_lora_rank"]
    rank, hidden, key = config["q_lora_rank"], config["moe_intermediate_size"], config["index_head_dim"]
    modules = {"attn_norm": (width,), "ffn_norm": (width,), "ffn.gate": (config["n_routed_experts"], width)}
    modules |= under("attn", {"wq_a": (rank, width), "q_norm": (rank,), "wq_b": (queries, rank), "wkv": (head, width)})
    modules |= under(
        "attn", {"kv_norm": (head,), "wo_a": (ranks, queries // config["o_groups"]), "wo_b": (width, ranks)}
    )
    for network in ("shared_experts", *(f"experts.{expert}" for expert in range(config["n_routed_experts"]))):
        modules |= under(f"ffn.{network}", {"w1": (hidden, width), "w2": (width, hidden), "w3": (hidden, width)})
    if layer in config["kv_source_layer_ids"]:
        modules |= under("attn.compressor", {"wkv": (head, width), "norm": (head,)})
        modules |= {"attn.compressor.wgate": (head, width)} if config["compress_ratios"][layer] > 1 else {}
        modules |= under("attn.indexer", {"wk": (key, head), "k_norm": (key,)})
    if layer in config["index_source_layer_ids"]:
        heads = config["index_n_heads"]
        modules |= under("attn.indexer", {"wq_b": (heads * key, rank), "weights_proj": (heads, width)})
    others = {"attn.attn_sink": (config["num_attention_heads"],), "ffn.gate.bias": (config["n_routed_experts"],)}
    if layer in config["engram_layer_ids"]:
        sizes, row = plain.head_sizes(config)[config["engram_layer_ids"].index(layer)], config["engram_head_dim"]
        modules |= under("engram", {"embed": (sizes.sum(), row), "wkv": ((streams + 1) * width, sizes.size * row)})
        others |= under("engram", {"q_weight": (streams, width), "k_weight": (streams, width)})
    mixes = (2 + streams) * streams
    for site in "attn", "ffn":
        others |= {f"hc_{site}_fn": (mixes, streams * width), f"hc_{site}_base": (mixes,), f"hc_{site}_scale": (3,)}
    return under(f"layers.{layer}", others | {f"{module}.weight": shape for module, shape in modules.items()})


def _drawn(random, name, shape):
    noise = random.standard_normal(shape, np.float32)
    if "norm" in name or name.endswith(("_scale", "_weight")):
        return 1 + 0.2 * noise
    if "embed" in name:
        return noise
    return noise * (shape[-1] ** -0.5 if len(shape) > 1 else 0.2)


def save(folder, shape):
    import torch

    config, random, fp4 = {"hc_eps": 1e-6} | tiny.SHAPE | shape, np.random.default_rng(0), {}
    quantization = config.pop("quantization_config", None)
    folder.mkdir(exist_ok=True)
    tiny.save_tokenizer(folder, config["vocab_size"])
    classes = plain.token_classes(Tokenizer.from_file(str(folder / "tokenizer.json")))
    if config["engram_layer_ids"]:
        config["engram_compressed_vocab_size"] = max(classes) + 1
        config["engram_num_embeddings"] = plain.head_sizes(config).sum(axis=(1, 2)).tolist()
    vocabulary = config["vocab_size"], config["hidden_size"]
    shapes = {"embed.weight": vocabulary, "head.weight": vocabulary, "norm.weight": vocabulary[1:]}
    for layer in range(config["num_hidden_layers"]):
        shapes |= _layer_shapes(config, layer)
    weights = {name: _drawn(random, name, shape) for name, shape in shapes.items()}
    tensors = dict(weights)
    for name, shape in shapes.items() if quantization else ():
        if ".experts." in name:
            *fp4[name], weights[name] = random_fp4(random, shape)
        elif "engram.embed" in name:
            exponents = random.integers(126, 129, (shape[0], shape[1] // 32), np.uint8)
            tensors[name] = torch.from_numpy(weights[name]).to(torch.float8_e4m3fn)
            tensors[name.replace("weight", "scale")] = torch.from_numpy(exponents).view(torch.float8_e8m0fnu)
            weights[name] = tensors[name].float().numpy() * 2.0 ** (exponents - 127.0).repeat(32, axis=1)
    outer = NAMES | {"text_config": config | {"model_type": "deepseek_v41_text"}}
    write(folder, outer | ({"quantization_config": quantization} if quantization else {}), tensors, fp4)
    return plain.Model(config, weights, classes)


ENGRAM = {"engram_vocab_size": 50, "engram_pad_token_id": 2, "engram_head_dim": 32}

SPECIMENS = (
    Specimen(
        "deepseek_v41",
        (
            FIRST
            | ENGRAM
            | {
                "num_hidden_layers": 4,
                "compress_ratios": [0, 2, 2, 2, 0],
                "kv_source_layer_ids": [1],
                "index_source_layer_ids": [1, 3],
                "candidate_source_layer_id": 1,
                "candidate_topk_blocks": 4,
                "candidate_block_size": 3,
                "engram_layer_ids": [0, 2],
                "engram_max_ngram_size": 4,
                "engram_n_heads": 2,
                "rms_norm_eps": 1e-20,
            },
            SECOND
            | {
                "num_hidden_layers": 3,
                "compress_ratios": [2, 1, 1],
                "kv_source_layer_ids": [0, 1],
                "index_source_layer_ids": [0, 1],
                "engram_layer_ids": [],
                "num_experts_per_tok": 1,
                "compress_rope_theta": 2000.0,
            },
        ),
        save=save,
        is_design=True,
        for_converter={"quantization_config": QUANTIZATION},
    ),
)

_MAKER = {"compressor.wkv.weight": (512, 5120), "compressor.norm.weight": (512,)}
_MAKER |= {"indexer.wk.weight": (128, 512), "indexer.k_norm.weight": (128,)}
_ROWS = {1: 384006168, 14: 384016682}

PUBLISHED = (
    Published(
        "deepseek-ai/DeepSeek-V4.1-Flash-1017",
        "deepseek_v41",
        "Public copies of its config, and the names in llama.cpp's converter, with Engram's shapes and types from "
        "headers. The tower for images and the drafter are left out, so the count is this list's own.",
        NAMES
        | {
            "dtype": "bfloat16",
            "quantization_config": QUANTIZATION,
            "text_config": FLASH
            | {
                "hidden_size": 5120,
                "num_hidden_layers": 40,
                "num_nextn_predict_layers": 3,
                "compress_ratios": [0] * 2 + [2] * 18 + [1] * 20 + [0] * 3,
                "kv_source_layer_ids": [2, 8, 14, 20],
                "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
                "candidate_source_layer_id": 20,
                "candidate_topk_blocks": 2048,
                "candidate_block_size": 8,
                "q_lora_rank": 1280,
                "index_n_heads": 32,
                "moe_intermediate_size": 2304,
                "n_routed_experts": 384,
                "rms_norm_eps": 1e-20,
                "engram_layer_ids": list(_ROWS),
                "engram_num_embeddings": list(_ROWS.values()),
                "engram_max_ngram_size": 4,
                "engram_vocab_size": 16000000,
                "engram_n_heads": 8,
                "engram_head_dim": 256,
                "engram_pad_token_id": 2,
                "engram_compressed_vocab_size": 99092,
            },
        },
        {
            "embed.weight": (129280, 5120),
            "head.weight": (129280, 5120),
            "norm.weight": (5120,),
            **under("layers.{0-39}", layer_tensors(32, 5120, 1280, 2304, 384)),
            **under("layers.{0-39}.ffn.gate", {"bias": (384,), "bias_vl": (384,)}),
            **under("layers.{2,8,14,20}.attn", _MAKER),
            "layers.{2,8,14}.attn.compressor.wgate.weight": (512, 5120),
            **under(
                "layers.{2,8,14,20,24,28,32,36}.attn.indexer",
                scaled(32, wq_b=(4096, 1280)) | {"weights_proj.weight": (32, 5120)},
            ),
            **under(
                "layers.{1,14}.engram", scaled(32, wkv=(25600, 6144)) | {"q_weight": (4, 5120), "k_weight": (4, 5120)}
            ),
            **{f"layers.{layer}.engram.embed.weight": (rows, 256) for layer, rows in _ROWS.items()},
            **{f"layers.{layer}.engram.embed.scale": (rows, 8) for layer, rows in _ROWS.items()},
        },
        values=499_841_576_064,
        aside="bias_vl",
        dtypes=DTYPES,
        surplus=40 * 2 * 21,  # Each site's three scales are kept as 24.
    ),
)
