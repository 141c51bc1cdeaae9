"""Clef's joint head, which scores all options of all questions in a text at once. Its parts are layers of the stack.

An option or a question starts as the mean of its tokens' states. In the *routing* layers, each option reads the text.
In the *joint* layers, each question reads the other questions and the text. An option is then scored against its
question. The options of all a step's texts are the rows of one array, and so are the questions.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.formulas import Value, gelu, maximum, sqrt
from colibri_jax.kernels.operands import Activations, Batch, Count
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.encoders.parts import Module, linear, rows_at
from colibri_jax.models.family import Params
from colibri_jax.models.weights import Origin, Role, SourceKind, Weight

Kind = Literal["gathering", "routing", "joint", "scoring"]
Spans = Int[Array, "rows 2"]  # The first row of another array, and the one after the last.

# A token's mark. Those of a question's instructions or of one option are a run, with unmarked tokens on both sides.
QUESTION_MARKS = {"noul": 1, "choice": 2, "score": 3}  # In the order of the embedding of types.
OPTION_MARK = 4
# The fewest tokens, with the unmarked ones around it, that a layout spends on each. This bounds a step's rows.
OPTION_TOKENS, QUESTION_TOKENS = 3, 7

LEAST_LENGTH = 1e-12  # Of a vector, in a cosine.
MOST_SCALE = 100.0
MEAN_COLUMNS = 256  # So many are averaged together, at most.


@dataclass(frozen=True)
class JointHead:
    width: int
    hidden_width: int
    heads: int
    routing_layers: int
    joint_layers: int
    norm_epsilon: float = 1e-5

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ModelError(f"The model's joint head is {self.width} wide, which does not make {self.heads} heads.")

    @property
    def kinds(self) -> list[Kind]:
        """Of its layers."""
        routing: list[Kind] = ["routing"] * self.routing_layers
        joint: list[Kind] = ["joint"] * self.joint_layers
        return ["gathering", *routing, *joint, "scoring"]


class Runs(NamedTuple):
    """A step's options or its questions. The first `real_rows` are real, and the rest pad them."""

    real_rows: Count
    tokens: Spans
    texts: Spans  # The tokens of each one's text.
    before: Int[Array, " tokens+1"]  # How many start before each token.


class Schema(NamedTuple):
    options: Runs
    questions: Runs

    @property
    def owners(self) -> Int[Array, " options"]:
        """Each option's question."""
        return self.questions.before[self.options.tokens[:, 0]] - 1

    @property
    def own_options(self) -> Spans:
        """Each question's."""
        firsts = self.options.before[self.questions.tokens[:, 0]]
        return jnp.stack([firsts, jnp.append(firsts[1:], self.options.real_rows)], axis=1)


class Evidence(NamedTuple):
    """What passes between the head's layers."""

    memory: Activations  # A row for each token.
    options: Activations
    priors: Float[Array, " options"]  # How well an option's own words fit its question.
    questions: Activations
    endings: Activations  # For each question, from the last token of its text.


def schema_of(batch: Batch) -> Schema:
    assert batch.marks is not None
    marks = batch.marks[:, 0]
    is_option, is_question = marks == OPTION_MARK, (marks > 0) & (marks < OPTION_MARK)
    return Schema(_runs(is_option, OPTION_TOKENS, batch), _runs(is_question, QUESTION_TOKENS, batch))


def means(ops: Ops, x: Activations, runs: Runs) -> Activations:
    """Of each run's rows. A query of zeros attends to all of them alike."""
    queries = jnp.zeros((len(runs.tokens), x.shape[1]), x.dtype)
    return ops.attend_within(queries, x, x, runs.tokens, runs.real_rows, _mean_columns(x.shape[1]), 1.0)


def gather(
    ops: Ops, head: JointHead, params: Params, states: Activations, words: Activations, schema: Schema, batch: Batch
) -> Evidence:
    """`words` has, for each option, the mean of its tokens' rows of the output matrix."""
    options, questions = schema
    states = _norm(ops, head, params, "hidden_norm", states)
    asked, endings = means(ops, states, questions), states[questions.texts[:, 1] - 1]
    queries = ops.map(
        lambda context, lexical, question: context + lexical + question,
        linear(ops, params, "proj_option_context", means(ops, states, options), options.real_rows),
        linear(ops, params, "proj_option_lexical", words, options.real_rows),
        linear(ops, params, "proj_option_question", asked, questions.real_rows)[schema.owners],
    )
    return Evidence(
        memory=linear(ops, params, "proj_memory", states, batch.real_tokens),
        options=queries,
        priors=_cosines(ops, words, ops.add_scaled(asked, endings, 1.0)[schema.owners]),
        questions=linear(ops, params, "proj_question", asked, questions.real_rows),
        endings=linear(ops, params, "proj_global", endings, questions.real_rows),
    )


def route(ops: Ops, head: JointHead, params: Params, evidence: Evidence, schema: Schema, batch: Batch) -> Evidence:
    memory = _norm(ops, head, params, "cross_attn_norm_kv", evidence.memory)
    return evidence._replace(options=_read_text(ops, head, params, evidence.options, schema.options, memory, batch))


def join(ops: Ops, head: JointHead, params: Params, evidence: Evidence, schema: Schema, batch: Batch) -> Evidence:
    is_first, questions = "option_summary_norm" in params, schema.questions
    x = _summarized(ops, head, params, evidence, schema, batch) if is_first else evidence.questions
    normed, count = _norm(ops, head, params, "attn_norm", x), questions.real_rows
    attended = _attend(ops, head, params, "attn", normed, count, normed, count, questions.before[questions.texts])
    x = ops.add_scaled(x, attended, 1.0)
    return evidence._replace(questions=_read_text(ops, head, params, x, questions, evidence.memory, batch))


def score(ops: Ops, head: JointHead, params: Params, evidence: Evidence, schema: Schema) -> Activations:
    """`[tokens, 1]`, in which an option's tokens have its logit."""
    count = schema.options.real_rows
    questions = _norm(ops, head, params, "field_norm", evidence.questions)[schema.owners]
    options = _norm(ops, head, params, "option_norm", evidence.options)
    products = ops.map(lambda question, option: question * option, questions, options)
    distances = ops.map(lambda question, option: abs(question - option), questions, options)
    features = jnp.concatenate([questions, options, products, distances], axis=1)
    hidden = ops.map(gelu, linear(ops, params, "scorer", features, count))
    residuals = linear(ops, params, "scorer_out", hidden, count)[:, 0]

    def logit(
        prior: Value, cosine: Value, residual: Value, prior_scale: Value, joint_scale: Value, gate: Value
    ) -> Value:
        return prior_scale * prior + gate * (joint_scale * cosine + residual)

    scales = (params[name] for name in _SCALES)
    logits = ops.map(logit, evidence.priors, _cosines(ops, questions, options), residuals, *scales)
    return logits[schema.options.before[1:] - 1, None]


def workload(head: JointHead, width: int) -> Workload:
    """For each token of a step. Its `width` is what the head adds to the states that pass from layer to layer."""
    gathering = 2 * width + (3 * width + 4 * head.width) / OPTION_TOKENS + 3 * width / QUESTION_TOKENS
    reading = 3 * head.width + max(9 * head.width, 2 * (head.width + head.hidden_width)) / OPTION_TOKENS
    evidence = head.width * (1 + 1 / OPTION_TOKENS + 2 / QUESTION_TOKENS)
    return Workload(
        width=math.ceil(width / OPTION_TOKENS + evidence),
        layer_floats=math.ceil(max(gathering, reading)),
        widest_input=max(width, 4 * head.width, head.hidden_width),
        heads=max(head.heads, width // _mean_columns(width)),
        key_width=max(head.width, _mean_columns(width)),
    )


def weights(head: JointHead, width: int, first_layer: int) -> Iterator[Weight]:
    """`width` is that of the states. A GGUF numbers the routing layers and the joint ones together."""
    layer, own = first_layer, head.width
    outer = _Module(("joint_head.",), layer, "decision.")
    yield from outer.norm("hidden_norm", width, "hidden_norm")
    for name in "option_context", "option_lexical", "option_question", "memory", "question", "global":
        yield from outer.linear(f"proj_{name}", (own, width), f"{name}_projection", bias=False)

    for index in range(head.routing_layers):
        module = _Module((f"joint_head.evidence_layers.{index}.",), layer := layer + 1, f"dec.blk.{index}.")
        yield from module.norm("cross_attn_norm_kv", own, "memory_norm")
        yield from module.attention("cross_attn", own, "query_norm", "attention")
        yield from module.network(head, "feedforward_norm", "feedforward.0", "feedforward.3")

    yield from _Module(outer.prefixes, layer + 1, "decision.").norm("option_summary_norm", own, "option_summary_norm")
    yield _Module(outer.prefixes, layer + 1).rows("token_types", (len(QUESTION_MARKS), own), "type_embedding")
    for index in range(head.joint_layers):
        in_gguf = f"dec.blk.{head.routing_layers + index}."
        module = _Module((f"joint_head.layers.{index}.",), layer := layer + 1, in_gguf)
        yield from module.attention("attn", own, "norm1", "self_attn")
        yield from module.attention("cross_attn", own, "norm2", "multihead_attn")
        yield from module.network(head, "norm3", "linear1", "linear2")

    yield from _scoring_weights(_Module(outer.prefixes, layer + 1, "decision."), own)


def _runs(is_marked: Bool[Array, " tokens"], least_tokens: int, batch: Batch) -> Runs:
    assert batch.bounds is not None
    token_count, padded = len(is_marked), jnp.pad(is_marked, 1)
    is_first, is_last = is_marked & ~padded[:-2], is_marked & ~padded[2:]
    before = jnp.pad(jnp.cumsum(is_first, dtype=jnp.int32), (1, 0))
    capacity, places = token_count // least_tokens + 1, jnp.arange(token_count, dtype=jnp.int32)

    def by_run(is_chosen: Array, values: Array) -> Array:
        rows = jnp.where(is_chosen, before[1:] - 1, capacity)
        return jnp.full(capacity, token_count, jnp.int32).at[rows].set(values, mode="drop")

    starts, ends = by_run(is_first, places), by_run(is_last, places + 1)
    return Runs(before[-1], jnp.stack([starts, ends], axis=1), jnp.pad(batch.bounds, ((0, 1), (0, 0)))[starts], before)


def _mean_columns(width: int) -> int:
    return math.gcd(width, MEAN_COLUMNS)


def _summarized(
    ops: Ops, head: JointHead, params: Params, evidence: Evidence, schema: Schema, batch: Batch
) -> Activations:
    """The questions as they enter the joint layers. Each gains a summary of its options, its ending and its type."""
    assert batch.marks is not None
    x, options, questions = evidence.questions, evidence.options, schema.questions
    summaries = ops.attend_within(
        x, options, options, schema.own_options, questions.real_rows, head.width, head.width**-0.5
    )
    types = jnp.clip(batch.marks[questions.tokens[:, 0], 0] - 1, 0, len(QUESTION_MARKS) - 1)
    return ops.map(
        lambda question, summary, ending, kind: question + summary + ending + kind,
        x,
        _norm(ops, head, params, "option_summary_norm", summaries),
        evidence.endings,
        rows_at(ops, params, "token_types", types, x),
    )


def _read_text(
    ops: Ops, head: JointHead, params: Params, x: Activations, runs: Runs, memory: Activations, batch: Batch
) -> Activations:
    """Each row attends to its text's tokens, and then passes a feed-forward network."""
    normed, count = _norm(ops, head, params, "cross_attn_norm", x), runs.real_rows
    attended = _attend(ops, head, params, "cross_attn", normed, count, memory, batch.real_tokens, runs.texts)
    x = ops.add_scaled(x, attended, 1.0)
    hidden = ops.map(gelu, linear(ops, params, "ffn_up", _norm(ops, head, params, "ffn_norm", x), count))
    return ops.add_scaled(x, linear(ops, params, "ffn_down", hidden, count), 1.0)


def _attend(
    ops: Ops,
    head: JointHead,
    params: Params,
    name: str,
    x: Activations,
    count: Count,
    seen: Activations,
    seen_count: Count,
    spans: Spans,
) -> Activations:
    queries, head_width = linear(ops, params, f"{name}_q", x, count), head.width // head.heads
    keys, values = (linear(ops, params, f"{name}_{part}", seen, seen_count) for part in "kv")
    attended = ops.attend_within(queries, keys, values, spans, count, head_width, head_width**-0.5)
    return linear(ops, params, f"{name}_o", attended, count)


def _norm(ops: Ops, head: JointHead, params: Params, name: str, x: Activations) -> Activations:
    return ops.layer_norm(x, params[name], params[f"{name}_bias"], head.norm_epsilon)


def _cosines(ops: Ops, first: Activations, second: Activations) -> Float[Array, " rows"]:
    def cosine(product: Value, first_square: Value, second_square: Value) -> Value:
        return product / maximum(sqrt(first_square), LEAST_LENGTH) / maximum(sqrt(second_square), LEAST_LENGTH)

    pairs = (first, second), (first, first), (second, second)
    return ops.map(cosine, *(ops.sum(lambda a, b: a * b, *pair, axis=1) for pair in pairs))


@dataclass(frozen=True)
class _Module(Module):
    """Its names in a GGUF do not follow from its layer."""

    gguf_prefix: str = ""

    def weight(self, name: str, shape: tuple[int, ...], role: Role, *hf: str, gguf: str) -> Weight:
        weight = super().weight(name, shape, role, *hf, gguf=gguf)
        return weight.found_at("gguf", Origin(self.gguf_prefix + gguf, shape))

    def attention(self, name: str, width: int, hf_norm: str, hf: str) -> Iterator[Weight]:
        """torch keeps the three input matrices in one tensor, and a GGUF keeps them apart."""
        yield from self.norm(f"{name}_norm", width, hf_norm)
        rows = {f"{name}_{part}": width for part in "qkv"}
        for weight in self.fused(rows, width, f"{hf}.in_proj_", name, bias=True):
            tensor = f"{weight.name}.weight" if weight.name in rows else weight.name.replace("_bias", ".bias")
            yield weight.found_at("gguf", Origin(self.gguf_prefix + tensor, weight.shape))
        yield from self.linear(f"{name}_o", (width, width), f"{hf}.out_proj")

    def network(self, head: JointHead, hf_norm: str, hf_up: str, hf_down: str) -> Iterator[Weight]:
        yield from self.norm("ffn_norm", head.width, hf_norm)
        yield from self.linear("ffn_up", (head.hidden_width, head.width), hf_up)
        yield from self.linear("ffn_down", (head.width, head.hidden_width), hf_down)


def _scale(logarithm: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.exp(np.minimum(logarithm, np.float32(math.log(MOST_SCALE))))


def _share(logit: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.exp(-np.logaddexp(np.float32(0), -logit))


# From what safetensors holds to the factors themselves, which a GGUF has in one vector, in this order.
_SCALES = {"prior_logit_scale": _scale, "joint_logit_scale": _scale, "residual_gate": _share}


def _scoring_weights(module: _Module, width: int) -> Iterator[Weight]:
    for name in "field_norm", "option_norm":
        yield from module.norm(name, width, name)
    yield from module.linear("scorer", (width, 4 * width), "residual_scorer.0")
    yield module.rows("scorer_out", (1, width), "residual_scorer.3")
    yield module.weight("scorer_out_bias", (1,), "trunk", "residual_scorer.3.bias", gguf="scorer_out.bias")
    for index, (name, change) in enumerate(_SCALES.items()):
        in_gguf = Origin("decision.scales", (len(_SCALES),), change=partial(np.take, indices=index))
        origins: dict[SourceKind, tuple[Origin, ...]] = {
            "safetensors": (Origin(f"joint_head.{name}", (), change=change),),
            "gguf": (in_gguf,),
        }
        yield Weight(name, (1,), "trunk", origins, module.layer)
