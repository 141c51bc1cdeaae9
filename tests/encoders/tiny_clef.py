"""A tiny random Clef as Cloudflare lays it out, and an oracle for it in torch, on transformers' Qwen3.5."""

import json
import math
import re

import gguf
import numpy as np
import tokenizers
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.functional import cosine_similarity

from tests import tiny

# llama.cpp needs DeltaNet's keys as wide as its values.
BODY = tiny.SHAPE | tiny.FAMILY_SHAPES["qwen3_5"] | {"linear_key_head_dim": 16, "max_position_embeddings": 1024}
BODY |= {"vocab_size": 420}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "num_position_embeddings": 4}
HEAD = {"width": 96, "routing_layers": 2, "layers": 3, "heads": 4, "feedforward": 160}
SCALES = {"prior_logit_scale": 2.3, "joint_logit_scale": 1.8, "residual_gate": 0.9}

SYSTEM = (
    "Read the complete state and schema. Decide every field jointly. "
    "Each answer must be exactly one of that field's allowed options."
)
BEFORE = f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\nSTATE:\n"
AFTER = "\n<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\nJOINT SCHEMA DECISIONS:"
OUTCOMES = {
    "true": "The proposition is true or the answer is yes.",
    "false": "The proposition is false or the answer is no.",
}
TYPES = ["noul", "choice", "score"]

TEAM = {
    "type": "choice",
    "instructions": "Which team?",
    "criteria": {"sales": "Prices", "billing": None, "Ärger": {"z": 1, "a": ["é"]}, "Support": "Faults"},
}
ANGER = {"type": "score", "instructions": {"rate": "anger", "of": "the user"}, "criteria": ["calm", "cross", "wild"]}
URGENT = {"type": "noul", "instructions": "Is it urgent?"}
SPAM = {"type": "noul", "instructions": "Spam?", "criteria": {"false": "A real user wrote it."}}
TICKET = "I was charged twice, and the sky is blue. "
REQUESTS = {
    "choice": (TICKET, {"team": TEAM}),
    "score": (TICKET, {"anger": ANGER}),
    "noul": (TICKET, {"urgent": URGENT}),
    "several": (TICKET * 3, {"urgent": URGENT, "team": TEAM, "spam": SPAM, "anger": ANGER}),
    "json": ({"user": "Zoë", "amount": 12.5, "lines": [1, None, True, {"b": "\n", "a": '"'}]}, {"t": TEAM, "s": SPAM}),
}


class Routing(nn.Module):
    def __init__(self, width, heads, hidden):
        super().__init__()
        self.query_norm, self.memory_norm, self.feedforward_norm = (nn.LayerNorm(width) for _ in range(3))
        self.attention = nn.MultiheadAttention(width, heads)
        self.feedforward = network(width, hidden, width)

    def forward(self, x, memory):
        memory = self.memory_norm(memory)
        x = x + self.attention(self.query_norm(x), memory, memory)[0]
        return x + self.feedforward(self.feedforward_norm(x))


def network(inputs, hidden, outputs):
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Identity(), nn.Linear(hidden, outputs))


class Head(nn.Module):
    def __init__(self, hidden_size, width, routing_layers, layers, heads, feedforward):
        super().__init__()
        self.hidden_norm, self.type_embedding = nn.LayerNorm(hidden_size), nn.Embedding(3, width)
        for name in "memory", "question", "global", "option_question", "option_context", "option_lexical":
            self.add_module(f"{name}_projection", nn.Linear(hidden_size, width, bias=False))
        self.option_summary_norm, self.field_norm, self.option_norm = (nn.LayerNorm(width) for _ in range(3))
        self.evidence_layers = nn.ModuleList(Routing(width, heads, feedforward) for _ in range(routing_layers))
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(width, heads, feedforward, 0.0, "gelu", norm_first=True) for _ in range(layers)
        )
        self.residual_scorer = network(4 * width, width, 1)
        for name in SCALES:
            self.register_parameter(name, nn.Parameter(torch.zeros(())))

    def forward(self, states, words, fields):
        """Each field is a type, the slice of its instructions, and those of its options."""
        states = self.hidden_norm(states)
        memory, routed, rows, priors = self.memory_projection(states), [], [], []
        for kind, instructions, spans in fields:
            asked = states[instructions].mean(0)
            context, lexical = (torch.stack([x[span].mean(0) for span in spans]) for x in (states, words))
            options = self.option_context_projection(context) + self.option_lexical_projection(lexical)
            options += self.option_question_projection(asked)
            for layer in self.evidence_layers:
                options = layer(options, memory)
            row = self.question_projection(asked)
            row += self.option_summary_norm((options @ row / len(row) ** 0.5).softmax(0) @ options)
            rows.append(row + self.global_projection(states[-1]) + self.type_embedding.weight[TYPES.index(kind)])
            routed.append(self.option_norm(options))
            priors.append(cosine_similarity(lexical, (asked + states[-1])[None]))
        rows = torch.stack(rows)
        for layer in self.layers:
            rows = layer(rows, memory)
        prior_scale, joint_scale = (min(math.exp(x), 100) for x in (self.prior_logit_scale, self.joint_logit_scale))
        for row, options, prior in zip(self.field_norm(rows), routed, priors, strict=True):
            row = row.expand_as(options)
            residual = self.residual_scorer(torch.cat([row, options, row * options, (row - options).abs()], 1))[:, 0]
            joint = joint_scale * cosine_similarity(row, options) + residual
            yield prior_scale * prior + self.residual_gate.sigmoid() * joint


class Clef:
    """Saves a model in the folder, and answers as that must."""

    def __init__(self, folder, head=HEAD, is_tied=False, scales=SCALES, **body):
        self.folder, text = folder, BODY | body | {"tie_word_embeddings": is_tied}
        values = {"text_config": text, "vision_config": VISION, "tie_word_embeddings": is_tied}
        self.body = tiny.save_multimodal(folder, "qwen3_5", values)
        self.sizes = {"hidden_size": text["hidden_size"]} | head
        self.head, random = Head(**self.sizes).eval(), torch.Generator().manual_seed(0)
        for name, parameter in self.head.named_parameters():
            noise = torch.randn(parameter.shape, generator=random)
            if parameter.ndim == 2:
                parameter.data = noise * (1 if "embedding" in name else parameter.shape[1] ** -0.5)
            elif parameter.ndim == 1:
                parameter.data = 0.2 * noise + ("norm" in name and name.endswith("weight"))
            else:
                parameter.data = torch.tensor(scales[name])
        save_file(self.head.state_dict(), folder / "joint_head.safetensors")
        (folder / "joint_head_config.json").write_text(json.dumps(self.sizes))
        self.tokenizer = save_tokenizer(folder, BODY["vocab_size"] - 4)

    def encode(self, state, questions, state_tokens=None):
        """The tokens, the fields as `Head` takes them, and each field's labels."""
        tokens, fields, labels = self.tokenizer.encode(BEFORE).ids, [], []

        def add(value, most=None):
            compact = json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
            start, self.tokenizer.encode_special_tokens = len(tokens), True  # Which leaves their spellings as text.
            tokens.extend(self.tokenizer.encode(value if isinstance(value, str) else compact).ids[:most])
            self.tokenizer.encode_special_tokens = False
            return slice(start, len(tokens))

        add(state, state_tokens)
        add("\n\nSCHEMA FIELDS:\n")
        for name, question in questions.items():
            kind, criteria = question["type"], question.get("criteria", {})
            if kind == "score":
                options = {str(level): each for level, each in enumerate(criteria)}
            else:
                options = OUTCOMES | criteria if kind == "noul" else dict(sorted(criteria.items()))
            add(f"\nFIELD {len(fields) + 1}\nID: {name}\nTYPE: {kind}\nINSTRUCTION: ")
            instructions, spans = add(question.get("instructions") or name), []
            add("\nALLOWED OPTIONS:\n")
            for label, description in options.items():
                add(f"OPTION {len(spans) + 1}: ")
                spans.append(add({"option_id": label} | ({} if description is None else {"description": description})))
                add("\n")
            add("END FIELD\n")
            fields.append((kind, instructions, spans))
            labels.append(list(options))
        return tokens + self.tokenizer.encode(AFTER).ids, fields, labels

    @torch.no_grad()
    def probabilities(self, state, questions, state_tokens=None):
        """By question and label."""
        tokens, fields, labels = self.encode(state, questions, state_tokens)
        states = self.body.model.language_model(torch.tensor([tokens]), use_cache=False).last_hidden_state[0]
        logits = self.head(states, self.body.lm_head.weight[tokens], fields)
        return {
            name: dict(zip(own, each.double().softmax(0).tolist(), strict=True))
            for name, own, each in zip(questions, labels, logits, strict=True)
        }

    def save_gguf(self, path, **further_keys):
        """With llama.cpp's names, but with DeltaNet's heads left in their order."""
        body, head, writer = self.body.config.text_config, self.sizes, gguf.GGUFWriter(path, "clef")
        keys = {
            "block_count": body.num_hidden_layers,
            "context_length": body.max_position_embeddings,
            "embedding_length": body.hidden_size,
            "feed_forward_length": body.intermediate_size,
            "attention.head_count": body.num_attention_heads,
            "attention.head_count_kv": body.num_key_value_heads,
            "attention.key_length": body.head_dim,
            "attention.layer_norm_rms_epsilon": body.rms_norm_eps,
            "attention.layer_norm_epsilon": 1e-5,
            "rope.dimension_count": body.head_dim // 4,
            "rope.freq_base": float(body.rope_parameters["rope_theta"]),
            "ssm.conv_kernel": body.linear_conv_kernel_dim,
            "ssm.state_size": body.linear_key_head_dim,
            "ssm.group_count": body.linear_num_key_heads,
            "ssm.time_step_rank": body.linear_num_value_heads,
            "ssm.inner_size": body.linear_num_value_heads * body.linear_value_head_dim,
            "ssm.v_head_reordered": False,
            "decision.type": "clef",
            "decision.block_count": head["layers"],
            "decision.routing_block_count": head["routing_layers"],
            "decision.head_count": head["heads"],
        }
        for key, value in (keys | further_keys).items():
            writer.add_key_value(f"clef.{key}", value, gguf.GGUFValueType.get_type(value))
        added, size = self.tokenizer.get_added_tokens_decoder(), self.tokenizer.get_vocab_size()
        kinds = {key: gguf.TokenType["CONTROL" if each.special else "USER_DEFINED"] for key, each in added.items()}
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list(list(map(self.tokenizer.id_to_token, range(size))))
        writer.add_token_types([kinds.get(token, gguf.TokenType.NORMAL) for token in range(size)])
        writer.add_token_merges([" ".join(pair) for pair in json.loads(self.tokenizer.to_str())["model"]["merges"]])
        for name, values in (*self._body_in_gguf(), *self._head_in_gguf()):
            writer.add_tensor(name, np.ascontiguousarray(values))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def _body_in_gguf(self):
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35, BODY["num_hidden_layers"])
        for name, parameter in self.body.named_parameters():
            if "visual" in name:
                continue
            values, name = parameter.detach().numpy(), name.replace("language_model.", "")
            if name.endswith("norm.weight") and "linear_attn" not in name:
                values = values + 1
            name = names.get_name(name.replace("dt_bias", "dt_proj.bias"), try_suffixes=(".weight", ".bias"))
            yield name, -np.exp(values) if name.endswith("ssm_a") else values.squeeze()

    def _head_in_gguf(self):
        prior, joint, gate = (getattr(self.head, name).item() for name in SCALES)
        yield "decision.scales", np.float32([*np.exp([prior, joint]).clip(max=100), 1 / (1 + math.exp(-gate))])
        for name, tensor in self.head.state_dict().items():
            if name in SCALES:
                continue
            name = re.sub(r"^layers\.(\d)", lambda m: f"layers.{int(m[1]) + self.sizes['routing_layers']}", name)
            for pattern, replacement in GGUF_SPELLINGS:
                name = re.sub(pattern, replacement, name)
            if "in_proj_" not in name:
                yield name, tensor.numpy()
                continue
            for part, values in zip("qkv", np.split(tensor.numpy(), 3), strict=True):
                yield name.replace("in_proj_", f"{part}."), values


GGUF_SPELLINGS = (
    (r"^(\w+)_projection", r"decision.proj_\1"),
    (r"^(\w+_norm)", r"decision.\1"),
    (r"^residual_scorer\.0", "decision.scorer"),
    (r"^residual_scorer\.3", "decision.scorer_out"),
    (r"^type_embedding", "token_types"),
    (r"^(evidence_)?layers", "dec.blk"),
    (r"self_attn\.", "attn_"),
    (r"(multihead_attn|attention)\.", "cross_attn_"),
    (r"out_proj", "o"),
    (r"norm1", "attn_norm"),
    (r"norm2|query_norm", "cross_attn_norm"),
    (r"memory_norm", "cross_attn_norm_kv"),
    (r"norm3|feedforward_norm", "ffn_norm"),
    (r"linear1|feedforward\.0", "ffn_up"),
    (r"linear2|feedforward\.3", "ffn_down"),
)


def save_tokenizer(folder, size):
    """It has merges across the layout's pieces, so a text that is tokenized whole comes out otherwise."""
    byte_level, tokenizer = tokenizers.pre_tokenizers.ByteLevel, tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    schema = 'FIELD ID: TYPE: INSTRUCTION: Is\nALLOWED OPTIONS:\nOPTION 1: {"description":"a","option_id":"b"}\n\n\n'
    tokenizer.train_from_iterator([SYSTEM, *OUTCOMES.values(), schema * 3], trainer)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer
