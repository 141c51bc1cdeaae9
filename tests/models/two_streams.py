"""A family that the package knows nothing of: it has two residual streams, and routes by token id.

It is written against `Family` and `Ops` alone. `oracle` is the same model in NumPy.
"""

import json
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.operands import Routing
from colibri_jax.models.family import ExpertSpec, Family, LayerOutput, LayerSpec, ModelConfig, Routed
from colibri_jax.models.state import kv_state
from colibri_jax.models.weights import Origin, Weight

EPSILON = 1e-5
SHAPE = {"vocabulary": 200, "width": 64, "layers": 4, "max_context": 256, "experts": 8, "top_k": 2}
SHAPE |= {"heads": 2, "inner_width": 32, "leak": 0.25}


@dataclass(frozen=True, kw_only=True)
class TwoStreamsConfig(ModelConfig):
    heads: int
    inner_width: int
    leak: float  # How much of each stream joins the other in a layer.


class Streams(NamedTuple):
    attended: jax.Array
    expert: jax.Array
    tokens: jax.Array


def weights(config):
    def weight(name, shape, role, layer=None, expert=None):
        named = Weight(name, shape, role, {}, layer, expert)
        return named._replace(origins={"safetensors": (Origin(named.path, shape),)})

    width, inner = config.width, config.inner_width
    yield weight("embedding", (config.vocabulary, width), "embedding")
    yield weight("output", (config.vocabulary, width), "output")
    yield weight("input_norm", (width,), "trunk")
    yield weight("output_norm", (width,), "trunk")
    for layer in range(config.layers):
        yield weight("norm", (width,), "trunk", layer)
        for name in "queries", "keys", "values":
            yield weight(name, (width, width), "dense", layer)
        if layer:
            yield weight("experts_of_token", (config.vocabulary * config.top_k,), "trunk", layer)
            for expert in range(config.experts):
                for part, shape in ("gate", (inner, width)), ("up", (inner, width)), ("down", (width, inner)):
                    yield weight(part, shape, "expert", layer, expert)


def layers(config):
    state = kv_state(config.heads, config.width // config.heads)
    return [LayerSpec(state, ExpertSpec(is_scored=False) if layer else None) for layer in range(config.layers)]


def embed(ops, config, params, vectors, tokens):
    return Streams(vectors, ops.rms_norm(vectors, params["input_norm"], EPSILON), tokens)


def route(ops, config, params, streams, batch):
    table, is_real = params["experts_of_token"].reshape(-1, config.top_k), streams.tokens[:, None] >= 0
    picks = jnp.where(is_real, table[streams.tokens].astype(jnp.int32), -1)
    shares = jnp.where(picks >= 0, jnp.float32(1 / config.top_k), 0)
    return Routed(ops.rms_norm(streams.expert, params["norm"], EPSILON), Routing(picks, shares))


def before_experts(ops, config, spec, params, streams, kv, batch):
    normed = ops.rms_norm(streams.attended, params["norm"], EPSILON)
    projected = ops.linear(normed, [params["queries"], params["keys"], params["values"]], batch.real_tokens)
    mixed, kv = ops.attend(*projected, kv, batch, 0.2, 0)
    attended = ops.add_scaled(streams.attended, mixed, 1.0)
    streams = streams._replace(attended=attended, expert=ops.add_scaled(streams.expert, attended, config.leak))
    return LayerOutput(streams, kv, route(ops, config, params, streams, batch) if spec.experts else None)


def after_experts(ops, config, streams, routed, outputs):
    expert = ops.combine(streams.expert, outputs, routed.routing.weights, 1.0)
    return streams._replace(attended=ops.add_scaled(streams.attended, expert, config.leak), expert=expert)


def head(ops, config, params, streams, rows, count):
    both = ops.add_scaled(streams.attended, streams.expert, 1.0)
    return ops.linear(ops.rms_norm(both, params["output_norm"], EPSILON), [rows], count)[0]


def workload(config):
    width = config.width
    return Workload(
        width=width,
        has_experts=True,
        layer_floats=10 * width,
        widest_input=width,
        heads=config.heads,
        attention_products=2 * width,
        key_width=width,
    )


FAMILY = Family(
    model_type="two_streams",
    gguf_architecture="two_streams",
    config_class=TwoStreamsConfig,
    config_from_hf=lambda fields: TwoStreamsConfig(**{key: fields.get(key) for key in SHAPE}),
    config_from_gguf=None,
    weights=weights,
    layers=layers,
    workload=workload,
    embed=embed,
    before_experts=before_experts,
    after_experts=after_experts,
    head=head,
    route=route,
    hidden=lambda streams: streams.attended,
    with_hidden=lambda streams, hidden: streams._replace(attended=hidden),
)


def save(folder):
    """Write a random model, and give its tensors."""
    random, tensors = np.random.default_rng(0), {}
    for weight in weights(TwoStreamsConfig(**SHAPE)):
        if weight.name == "experts_of_token":
            values = np.stack([random.permutation(SHAPE["experts"]) for _ in range(SHAPE["vocabulary"])])
            values = values[:, : SHAPE["top_k"]].ravel()
        elif weight.role == "trunk":
            values = 1 + 0.2 * random.standard_normal(weight.shape)
        else:
            values = random.standard_normal(weight.shape) * weight.shape[1] ** -0.5
        tensors[weight.path] = values.astype(np.float32)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": FAMILY.model_type, **SHAPE}))
    return tensors


def oracle(tensors, tokens, after_layer=lambda layer, attended: attended):
    def norm(x, weight):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON) * weight

    def one_expert(prefix, x):
        gate, up = (tensors[f"{prefix}.{part}"] @ x for part in ("gate", "up"))
        return tensors[f"{prefix}.down"] @ (gate / (1 + np.exp(-gate)) * up)

    attended = tensors["embedding"][tokens].astype(np.float64)
    expert = norm(attended, tensors["input_norm"])
    for layer in range(SHAPE["layers"]):
        prefix = f"layers.{layer}"
        normed = norm(attended, tensors[f"{prefix}.norm"])
        queries, keys, values = (
            (normed @ tensors[f"{prefix}.{name}"].T).reshape(len(tokens), SHAPE["heads"], -1)
            for name in ("queries", "keys", "values")
        )
        scores = np.exp(0.2 * np.einsum("qhd,khd->hqk", queries, keys)) * np.tri(len(tokens))
        mixed = np.einsum("hqk,khd->qhd", scores / scores.sum(-1, keepdims=True), values)
        attended = attended + mixed.reshape(attended.shape)
        expert = expert + SHAPE["leak"] * attended
        if layer:
            picks = tensors[f"{prefix}.experts_of_token"].reshape(-1, SHAPE["top_k"]).astype(int)[tokens]
            for place, x in enumerate(norm(expert, tensors[f"{prefix}.norm"])):
                expert[place] += np.mean([one_expert(f"{prefix}.experts.{pick}", x) for pick in picks[place]], axis=0)
            attended = attended + SHAPE["leak"] * expert
        attended = after_layer(layer, attended)
    return norm(attended + expert, tensors["output_norm"]) @ tensors["output"].T
