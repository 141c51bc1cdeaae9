"""Tiny random models, as transformers saves them and as llama.cpp lays them out."""

import copy
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
import numpy as np
import tokenizers

# Widths are multiples of 32, for Q8_0, Q4_0 and Q5_0. The K-quants need 256: pass `**WIDE`.
SHAPE = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
WIDE = {"hidden_size": 256, "intermediate_size": 256}
_ROUTED = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 16,
}
_GROUPED = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.5,
    "num_nextn_predict_layers": 0,
}
_LATENT = _GROUPED | {"num_attention_heads": 7, "num_key_value_heads": 7, "q_lora_rank": 32, "kv_lora_rank": 48}
_LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 8, "v_head_dim": 16}
_SPARSE = _LATENT | {"index_n_heads": 20, "index_head_dim": 24, "index_topk": 20}
_YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 64}
FAMILY_SHAPES = {
    "llama": {"tie_word_embeddings": False},
    "mistral": {"sliding_window": 20},
    "mixtral": {"num_local_experts": 6},
    "qwen2": {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3": {"head_dim": 24, "tie_word_embeddings": True, "rope_parameters": _YARN},
    "qwen3_moe": _ROUTED | {"num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": True},
    "olmoe": {"num_experts": 6, "num_experts_per_tok": 2},
    "qwen3_next": _ROUTED | _DELTA | {"shared_expert_intermediate_size": 64},
    "qwen3_5": _DELTA,
    "qwen3_5_moe": _ROUTED | _DELTA | {"shared_expert_intermediate_size": 64},
    "gpt_oss": {
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "head_dim": 16,
        "sliding_window": 20,
        "rope_parameters": _YARN | {"truncate": False},
    },
    "glm4_moe": _GROUPED | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "deepseek_v3": _LATENT | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "kimi_k2": _LATENT | {"n_group": 1, "topk_group": 1, "q_lora_rank": None},
    "glm4_moe_lite": _LATENT,
    "deepseek_v32": _SPARSE,
    "glm_moe_dsa": _SPARSE,
    "granitemoe": {
        "tie_word_embeddings": True,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.7,
        "logits_scaling": 1.5,
    },
}
ORACLES = {"kimi_k2": "deepseek_v3", "qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text"}
SPECIAL_TOKENS = ["<|end|>", "<|start|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
CORPUS = "the quick brown fox jumps over the lazy dog, and the user asks the assistant why the sky is blue"

# Where the float16 factors of a K-quant group lie, and about how large a weight is for each unit of them.
K_QUANTS = {"q4_k": ((0, 2), (250, 33)), "q5_k": ((0, 2), (500, 33)), "q6_k": ((208,), (1400,))}


def save_hf(folder: Path, model_type: str, *, dtype="float32", shards=1, seed=0, **config_overrides):
    """Save a model with every parameter random, and return it in float32 with exactly the values saved."""
    values = SHAPE | FAMILY_SHAPES[model_type] | config_overrides
    model = save_random(folder, ORACLES.get(model_type, model_type), values, dtype=dtype, seed=seed)
    if model_type == "kimi_k2":
        (path := Path(folder) / "config.json").write_text(
            json.dumps(json.loads(path.read_text()) | {"model_type": model_type})
        )
    if shards > 1:
        _shard(Path(folder), shards)
    return model


def save_random(folder: Path, model_type: str, values: dict, *, dtype="float32", seed=0, build=None, adjust=None):
    """The same for any config of transformers. `tests/specimens` explains `build` and `adjust`."""
    import torch
    import transformers

    torch.set_num_threads(1)  # The models are too small for more, and idle threads spin on another worker's core.
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(values))
    model = (build or transformers.AutoModelForCausalLM.from_config)(config).eval()
    random = np.random.default_rng(seed)
    for name, parameter in model.named_parameters():
        noise = random.standard_normal(tuple(parameter.shape), np.float32)
        drawn = noise * parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.2 * noise + ("norm" in name)
        parameter.data = torch.from_numpy(drawn).to(getattr(torch, dtype))
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.copy_(torch.from_numpy(0.2 * random.standard_normal(tuple(buffer.shape), np.float32)))
    if adjust:
        with torch.no_grad():
            adjust(model, random)
    model.save_pretrained(folder)
    # Parameter by parameter: `model.to` would round the rotary frequencies as well.
    for parameter in model.parameters():
        parameter.data = parameter.data.float()
    save_tokenizer(Path(folder), values.get("text_config", values)["vocab_size"])
    return model


def save_multimodal(folder: Path, model_type: str, values: dict):
    """A model with a vision tower, whose `values` have a text_config."""
    import transformers

    return save_random(folder, model_type, values, build=transformers.AutoModelForImageTextToText.from_config)


def logits_of(model, tokens: list[int]) -> np.ndarray:
    import torch

    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def save_gguf(
    hf_folder: Path, path: Path, encodings: Callable[[str], str] = lambda tensor_name: "f32", split: int = 1
) -> Path:
    """Write a folder from `save_hf` as GGUF, and return the path of the file or of its first part.

    `encodings` is asked about each matrix but the routers, which stay f32 like the vectors. One that `gguf` cannot
    quantize gets random values of the usual size: `gguf_weights` tells what a file holds.
    """
    hf_folder, path = Path(hf_folder), Path(path)
    config = json.loads((hf_folder / "config.json").read_text())
    tensors = dict(_gguf_tensors(hf_folder, config))
    writer = gguf.GGUFWriter(path, config["model_type"], split_max_tensors=-(-len(tensors) // split) * (split > 1))
    _add_config(writer, config)
    _add_tokenizer(writer, hf_folder, config["vocab_size"])
    random = np.random.default_rng(0)
    for name, values in tensors.items():
        encoding = encodings(name) if values.ndim > 1 and "ffn_gate_inp" not in name else "f32"
        kind = gguf.GGMLQuantizationType[encoding.upper()]
        writer.add_tensor(name, _encoded(values, encoding, random), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def gguf_weights(*paths: Path) -> dict[str, np.ndarray]:
    """Every tensor in these files as float32, by the `gguf` package's own reader and dequantizer."""
    return {
        tensor.name: np.array(gguf.dequantize(tensor.data, tensor.tensor_type)).reshape(tensor.shape[::-1].tolist())
        for path in paths
        for tensor in gguf.GGUFReader(path).tensors
    }


def hf_weights(folder: Path) -> dict[str, np.ndarray]:
    """Every tensor in a folder as float32, by the `safetensors` package."""
    from safetensors.torch import load_file

    shards = map(load_file, sorted(folder.glob("*.safetensors")))
    return {name: tensor.float().numpy() for shard in shards for name, tensor in shard.items()}


def _shard(folder: Path, shards: int) -> None:
    """transformers takes a size for its shards, not a count."""
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    files = [f"model-{number + 1:05}-of-{shards:05}.safetensors" for number in range(shards)]
    weight_map = {name: files[index * shards // len(tensors)] for index, name in enumerate(tensors)}
    for file in files:
        save_file({name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "model.safetensors").unlink()


def save_tokenizer(folder: Path, vocabulary: int) -> None:
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocabulary,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    end = SPECIAL_TOKENS[0]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": end, "eos_token": end}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": CHAT_TEMPLATE}))


def _gguf_tensors(folder: Path, config: dict) -> Iterator[tuple[str, np.ndarray]]:
    architecture = {"llama": gguf.MODEL_ARCH.LLAMA, "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE}[config["model_type"]]
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for hf_name, values in hf_weights(folder).items():
        if hf_name.endswith("input_linear.weight"):
            for half, name in zip(np.split(values, 2, axis=1), ("gate", "up"), strict=True):
                yield f"blk.{hf_name.split('.')[2]}.ffn_{name}_exps.weight", np.ascontiguousarray(half)
            continue
        if "q_proj" in hf_name or "k_proj" in hf_name:
            # Within each head, row i of the first half and row i of the second become neighbours.
            halves = np.arange(len(values)).reshape(-1, 2, _head_width(config) // 2)
            values = values[halves.transpose(0, 2, 1).ravel()]
        yield names.get_name(hf_name, try_suffixes=(".weight", ".bias")), values


def _head_width(config: dict) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _add_config(writer: gguf.GGUFWriter, config: dict) -> None:
    rope = config["rope_parameters"]
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif rope["rope_type"] != "default":
        raise ValueError(f"save_gguf does not write {rope['rope_type']} rope scaling")
    writer.add_rope_freq_base(rope["rope_theta"])
    for add in (writer.add_rope_dimension_count, writer.add_key_length, writer.add_value_length):
        add(_head_width(config))
    for key, add in {
        "vocab_size": writer.add_vocab_size,
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "num_hidden_layers": writer.add_block_count,
        "num_attention_heads": writer.add_head_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "max_position_embeddings": writer.add_context_length,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "num_local_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "logits_scaling": writer.add_logit_scale,
    }.items():
        if key in config:
            add(config[key])


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, vocabulary: int) -> None:
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    padding = [f"[PAD{index}]" for index in range(len(tokens), vocabulary)]
    kinds = [gguf.TokenType.CONTROL if token in SPECIAL_TOKENS else gguf.TokenType.NORMAL for token in tokens]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens + padding)
    writer.add_token_types(kinds + [gguf.TokenType.UNUSED] * len(padding))
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHAT_TEMPLATE)


def _encoded(values: np.ndarray, encoding: str, random: np.random.Generator) -> np.ndarray:
    if encoding in K_QUANTS:
        return _random_groups(values.shape, encoding, random)
    try:
        return gguf.quantize(values, gguf.GGMLQuantizationType[encoding.upper()])
    except NotImplementedError:
        from tests.matrices import random_matrix

        *outer, columns = values.shape
        return random_matrix(random, encoding, values.size // columns, columns)[0].reshape(*outer, -1)


def _random_groups(shape: tuple[int, ...], encoding: str, random: np.random.Generator) -> np.ndarray:
    """Random bytes, but for the factors, which centre the weights on zero and keep a product's size."""
    group_weights, group_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[encoding.upper()]]
    if shape[-1] % group_weights:
        raise ValueError(f"{encoding} needs rows that are a multiple of {group_weights} long, not {shape[-1]}")
    groups = random.integers(0, 256, (*shape[:-1], shape[-1] // group_weights, group_bytes), np.uint8)
    for offset, units in zip(*K_QUANTS[encoding], strict=True):
        factors = random.uniform(0.8, 1.2, (*groups.shape[:-1], 1)) * shape[-1] ** -0.5 / units
        groups[..., offset : offset + 2] = factors.astype(np.float16).view(np.uint8)
    return groups.reshape(*shape[:-1], -1)
