"""What an encoder makes of its tokens' last states, as its publisher's files describe it."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from colibri_jax.errors import ModelError
from colibri_jax.models.header import Fields, require

Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Activation = Literal["identity", "tanh", "sigmoid", "relu", "gelu", "gelu_tanh", "silu"]

MAX_PROMPTS, MAX_PROMPT_CHARACTERS = 1024, 16_384

# Before sentence-transformers named its poolings, it had a switch for each. It joins their results in this order.
_POOLING_SWITCHES: dict[str, Pooling] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
GGUF_POOLINGS: dict[int, Pooling] = {1: "mean", 2: "cls", 3: "lasttoken"}
_TORCH_ACTIVATIONS: dict[str, Activation] = {
    "Identity": "identity",
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
}


@dataclass(frozen=True)
class Dense:
    """A layer that follows the pooling."""

    folder: str
    inputs: int
    outputs: int
    has_bias: bool
    activation: Activation


@dataclass(frozen=True)
class Embedder:
    pooling: tuple[Pooling, ...] = ("mean",)  # The results of several are joined.
    dense: tuple[Dense, ...] = ()
    normalizes: bool = False
    prompts: tuple[tuple[str, str], ...] = ()  # Names, and what each puts before a text.
    default_prompt: str = ""  # One of those names.
    pools_prompt: bool = True
    is_assumed: bool = False  # Whether its source names no pooling.
    usual_dimensions: int = 0  # If its publisher keeps only a vector's first values.

    def vector_width(self, width: int) -> int:
        return self.dense[-1].outputs if self.dense else width * len(self.pooling)


@dataclass(frozen=True)
class Reranker:
    """A classifier with one output, which reads a query and a document together."""

    pooling: Pooling = "cls"
    activation: Activation = "sigmoid"  # Of the score.


def side_file(fields: Fields, path: str) -> Fields:
    """A JSON object that lies beside the config. Empty if there is none."""
    return fields.section("side_files").section(path)


def task_from_hf(fields: Fields, width: int) -> dict[str, Any]:
    """The fields of an `EncoderConfig` that say what it is for."""
    limit = side_file(fields, "sentence_bert_config.json").optional_count("max_seq_length")
    # Where a tokenizer has no limit, transformers writes 1e30.
    stated = side_file(fields, "tokenizer_config.json").get("model_max_length")
    limit = limit or (stated if type(stated) is int and 0 < stated < 1 << 26 else 0)
    if any(name.endswith("ForSequenceClassification") for name in fields.items("architectures", str)):
        return {"usual_length": limit, "reranker": _reranker(fields)}
    return {"usual_length": limit, "embedder": _embedder(fields, width)}


def embedder_from_gguf(fields: Fields) -> Embedder:
    """A GGUF names only the pooling. Its vectors have unit length, as llama.cpp and Ollama give them."""
    require(fields, "pooling_type", (0, *GGUF_POOLINGS))
    pooling = GGUF_POOLINGS.get(fields.get("pooling_type"))
    return Embedder((pooling or "mean",), normalizes=True, is_assumed=not pooling)


def require_one_score(labels: int, where: str) -> None:
    if labels != 1:
        raise ModelError(f"{where} is a classifier with {labels} labels. Only a reranker, which has one, is supported.")


def _reranker(fields: Fields) -> Reranker:
    require_one_score(len(fields.section("id2label").values) or fields.count("num_labels", 2), fields.where)
    names = (
        side_file(fields, "config_sentence_transformers.json").get("activation_fn"),
        fields.section("sentence_transformers").get("activation_fn"),
        fields.get("sbert_ce_default_activation_function"),
    )
    return Reranker(activation=_torch_activation(next(filter(None, names), "Sigmoid"), fields.where))


def _embedder(fields: Fields, width: int) -> Embedder:
    listed = [
        Fields(each, f"{fields.where}, modules.json")
        for each in fields.section("side_files").items("modules.json", dict)
    ]
    if not listed:
        return Embedder(is_assumed=True)
    kinds = [str(module.get("type")).rpartition(".")[2] for module in listed]
    normalizes = kinds[-1] == "Normalize"
    dense_modules = listed[2 : len(listed) - normalizes]
    if kinds != ["Transformer", "Pooling", *["Dense"] * len(dense_modules), *["Normalize"] * normalizes]:
        raise ModelError(
            f"{listed[0].where} lists {', '.join(kinds):.200}. Only a Transformer and a Pooling are supported, "
            "followed by any Dense modules and a Normalize."
        )
    pooled = _module_config(fields, listed[1])
    pooling, dense = _poolings(pooled), list[Dense]()
    for module in dense_modules:
        inputs = dense[-1].outputs if dense else width * len(pooling)
        dense.append(_dense(_module_config(fields, module), module.get("path"), inputs))
    saved = side_file(fields, "config_sentence_transformers.json")
    return Embedder(
        pooling,
        tuple(dense),
        normalizes,
        *_prompts(saved),
        pools_prompt=bool(pooled.get("include_prompt", True)),
        usual_dimensions=saved.optional_count("truncate_dim"),
    )


def _module_config(fields: Fields, module: Fields) -> Fields:
    path = f"{module.get('path')}/config.json"
    if not (config := side_file(fields, path)).values:
        raise ModelError(f"{module.where} lists a module whose {path:.120} is missing. Download it.")
    return config


def _poolings(config: Fields) -> tuple[Pooling, ...]:
    switched_on = [pooling for switch, pooling in _POOLING_SWITCHES.items() if config.get(switch)]
    named = config.get("pooling_mode", switched_on) or "mean"
    poolings: list[Any] = named if isinstance(named, list) else [named]
    known = get_args(Pooling)
    if len(poolings) > len(known) or any(pooling not in known for pooling in poolings):
        raise ModelError(f"{config.where}: the pooling {named!r:.60} is not supported. These are: {', '.join(known)}.")
    return tuple(poolings)


def _dense(config: Fields, folder: str, inputs: int) -> Dense:
    require(config, "in_features", (inputs,))
    require(config, "use_residual", (False,))
    for key in "module_input_name", "module_output_name":
        require(config, key, ("sentence_embedding",))
    activation = _torch_activation(config.get("activation_function", "Tanh"), config.where)
    return Dense(folder, inputs, config.count("out_features"), bool(config.get("bias", True)), activation)


def _prompts(config: Fields) -> tuple[tuple[tuple[str, str], ...], str]:
    prompts = {name: text or "" for name, text in config.section("prompts").values.items()}
    are_texts = all(isinstance(text, str) and len(text) <= MAX_PROMPT_CHARACTERS for text in prompts.values())
    if len(prompts) > MAX_PROMPTS or not are_texts:
        raise ModelError(
            f"{config.where}: prompts must name at most {MAX_PROMPTS} texts of at most {MAX_PROMPT_CHARACTERS} "
            "characters."
        )
    require(config, "default_prompt_name", [*prompts, None])
    return tuple(prompts.items()), config.get("default_prompt_name", "")


def _torch_activation(path: object, where: str) -> Activation:
    """From the dotted name of a class, which is never imported."""
    if not (activation := _TORCH_ACTIVATIONS.get(str(path).rpartition(".")[2])):
        known = ", ".join(_TORCH_ACTIVATIONS)
        raise ModelError(f"{where}: the activation {path!r:.80} is not supported. These are: {known}.")
    return activation
