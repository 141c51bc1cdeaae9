"""DeepSeek V4.1 in plain NumPy, from a config and tensors as published. transformers does not have this model.

It shares no code with the package. `python -m experiments.peer_logits` holds it against llama.cpp.
"""

import math
import re
import unicodedata

import numpy as np


def token_classes(tokenizer):
    keys = []
    for token in range(tokenizer.get_vocab_size()):
        text = tokenizer.decode([token], skip_special_tokens=False)
        letters = unicodedata.normalize("NFD", unicodedata.normalize("NFKC", text))
        plain = re.sub("[ \t\r\n]+", " ", "".join(c for c in letters if unicodedata.category(c)[0] != "M").lower())
        bare = plain if plain == " " else plain.strip(" \v\f") or text
        keys.append(tokenizer.id_to_token(token) if "\ufffd" in text else bare)
    distinct = list(dict.fromkeys(keys))
    return [distinct.index(key) for key in keys]


def head_sizes(config):
    """By table, length of n-gram and head."""
    shape = len(config["engram_layer_ids"]), config["engram_max_ngram_size"] - 1, config["engram_n_heads"]
    primes = [n for n in range(config["engram_vocab_size"], 2000) if all(n % d for d in range(2, n))]
    return np.reshape(primes[: math.prod(shape)], shape)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def best(scores, count):
    return np.argsort(-scores, kind="stable")[:count]


class Model:
    def __init__(self, config, tensors, classes):
        self.config, self.classes = config, classes
        self.tensors = {name: values.astype(np.float64) for name, values in tensors.items()}

    def __call__(self, tokens):
        config = self.config
        streams = np.stack([self.tensors["embed.weight"][tokens]] * config["hc_mult"], axis=1)
        shares = np.eye(config["hc_mult"])[[0] * len(tokens)]
        self.candidates = None
        for layer in range(config["num_hidden_layers"]):
            self.layer = layer
            if layer in config["engram_layer_ids"]:
                streams = streams + self.engram(streams, tokens)
            for site, compute in ("attn", self.attention), ("ffn", self.experts):
                x = self.norm(np.einsum("ts,tsd->td", shares, streams)) * self.own(f"{site}_norm.weight")
                shares, gains, mix = self.mixes(site, streams)
                streams = np.einsum("tij,tid->tjd", mix, streams) + gains[..., None] * compute(x)[:, None]
        x = self.norm(np.einsum("ts,tsd->td", shares, streams)) * self.tensors["norm.weight"]
        return (x @ self.tensors["head.weight"].T).astype(np.float32)

    def own(self, name):
        return self.tensors[f"layers.{self.layer}.{name}"]

    def linear(self, name, x):
        return x @ self.own(f"{name}.weight").T

    def norm(self, x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"])

    def mixes(self, site, streams):
        n, epsilon = self.config["hc_mult"], self.config["hc_eps"]
        products = self.norm(streams.reshape(len(streams), -1)) @ self.own(f"hc_{site}_fn").T
        parts = np.split(products, [n, 2 * n], axis=1), self.own(f"hc_{site}_scale")
        bases = np.split(self.own(f"hc_{site}_base"), [n, 2 * n])
        pre, post, mix = (part * scale + base for part, scale, base in zip(*parts, bases, strict=True))
        mix = softmax(mix.reshape(-1, n, n)) + epsilon
        for axis in ([1, 2] * self.config["hc_sinkhorn_iters"])[:-1]:
            mix = mix / (mix.sum(axis, keepdims=True) + epsilon)
        return sigmoid(pre) + epsilon, 2 * sigmoid(post), mix

    def engram(self, streams, tokens):
        config, length = self.config, self.config["engram_max_ngram_size"]
        bound = (2**63 - 1) // config["engram_compressed_vocab_size"] // 2
        multipliers = [2 * int(n) + 1 for n in np.random.default_rng(10007 * self.layer).integers(0, bound, length)]
        padded = [self.classes[token] for token in [config["engram_pad_token_id"]] * length + list(tokens)]
        rows = [[] for _ in tokens]
        for position, picks in enumerate(rows, length):
            code, offset = padded[position] * multipliers[0], 0
            for back, sizes in enumerate(head_sizes(config)[config["engram_layer_ids"].index(self.layer)], 1):
                code ^= padded[position - back] * multipliers[back]
                for size in sizes.tolist():
                    picks.append(offset + code % size)
                    offset += size
        found = self.linear("engram.wkv", self.own("engram.embed.weight")[rows].reshape(len(rows), -1))
        keys, value = np.split(found.reshape(len(rows), config["hc_mult"] + 1, -1), [-1], axis=1)
        terms = self.norm(streams) * self.own("engram.q_weight") * self.norm(keys) * self.own("engram.k_weight")
        match = terms.sum(-1, keepdims=True) / math.sqrt(config["hidden_size"])
        return value * sigmoid(np.copysign(np.sqrt(np.maximum(abs(match), 1e-6)), match))

    def turned(self, x, positions):
        """`x` is `[positions, heads, width]`."""
        config, width, has_entries = self.config, self.config["qk_rope_head_dim"], self.ratio > 0
        theta = config["compress_rope_theta" if has_entries else "rope_theta"]
        speeds = theta ** (-np.arange(0, width, 2) / width)
        if has_entries and (yarn := config.get("rope_scaling")):
            trained = yarn["original_max_position_embeddings"]
            fast, slow = (
                width / 2 * math.log(trained / yarn[key] / math.tau, theta) for key in ("beta_fast", "beta_slow")
            )
            ramp = np.interp(range(width // 2), [max(math.floor(fast), 0), min(math.ceil(slow), width - 1)], [0, 1])
            speeds = speeds * (1 - ramp + ramp / yarn["factor"])
        pairs = x[..., -width:].copy().view(np.complex128) * np.exp(1j * positions[:, None, None] * speeds)
        return np.concatenate([x[..., :-width], pairs.view(np.float64)], axis=-1)

    @property
    def ratio(self):
        return self.config["compress_ratios"][self.layer]

    def attention(self, x):
        config, positions, width = self.config, np.arange(len(x)), self.config["head_dim"]
        narrow = self.norm(self.linear("attn.wq_a", x)) * self.own("attn.q_norm.weight")
        queries = self.turned(self.linear("attn.wq_b", narrow).reshape(len(x), -1, width), positions)
        vectors = self.norm(self.linear("attn.wkv", x)) * self.own("attn.kv_norm.weight")
        vectors = self.turned(vectors[:, None], positions)[:, 0]
        if self.layer in config["kv_source_layer_ids"]:
            self.compress(x)
        if self.layer in config["index_source_layer_ids"]:
            self.choose(x, narrow)
        results = []
        for position, query in enumerate(queries):
            seen = vectors[max(position + 1 - config["sliding_window"], 0) : position + 1]
            if self.ratio:
                seen = np.concatenate([seen, self.entries[self.chosen[position]]])
            scores = np.column_stack([query @ seen.T / math.sqrt(width), self.own("attn.attn_sink")])
            results.append(softmax(scores)[:, :-1] @ seen)
        groups = self.turned(np.array(results), -positions).reshape(len(x), config["o_groups"], -1)
        matrices = self.own("attn.wo_a.weight").reshape(config["o_groups"], config["o_lora_rank"], -1)
        return self.linear("attn.wo_b", np.einsum("tgd,grd->tgr", groups, matrices).reshape(len(x), -1))

    def compress(self, x):
        groups = x[: len(x) - len(x) % self.ratio].reshape(-1, self.ratio, x.shape[1])
        weights = softmax(self.linear("attn.compressor.wgate", groups), axis=1) if self.ratio > 1 else 1
        pooled = (self.linear("attn.compressor.wkv", groups) * weights).sum(1)
        entries = self.norm(pooled) * self.own("attn.compressor.norm.weight")
        keys = self.norm(self.linear("attn.indexer.wk", entries)) * self.own("attn.indexer.k_norm.weight")
        starts = self.ratio * np.arange(len(groups))
        self.entries, self.keys = (self.turned(each[:, None], starts)[:, 0] for each in (entries, keys))

    def choose(self, x, narrow):
        config, size = self.config, self.config.get("candidate_block_size")
        queries = self.linear("attn.indexer.wq_b", narrow).reshape(len(x), config["index_n_heads"], -1)
        by_head = np.maximum(self.turned(queries, np.arange(len(x))) @ self.keys.T, 0)
        scores = np.einsum("th,the->te", self.linear("attn.indexer.weights_proj", x), by_head)
        seen = [row[: (position + 1) // self.ratio] for position, row in enumerate(scores)]
        if self.layer == config.get("candidate_source_layer_id"):
            worths = [[row[start : start + size].max() for start in range(0, len(row), size)] for row in seen]
            self.candidates = [best(np.array([*each[:-1], np.inf]), config["candidate_topk_blocks"]) for each in worths]
        elif self.candidates:
            pairs = zip(seen, self.candidates, strict=True)
            seen = [np.where(np.isin(np.arange(len(row)) // size, blocks), row, -np.inf) for row, blocks in pairs]
        self.chosen = [best(row, config["index_topk"]) for row in seen]

    def experts(self, x):
        config, limit = self.config, self.config["swiglu_limit"]

        def network(name, x):
            gate, up = np.minimum(self.linear(f"{name}.w1", x), limit), self.linear(f"{name}.w3", x).clip(-limit, limit)
            return self.linear(f"{name}.w2", gate * sigmoid(gate) * up)

        result = network("ffn.shared_experts", x)
        for token, scores in enumerate(np.sqrt(np.logaddexp(self.linear("ffn.gate", x), 0))):
            picks = best(scores + self.own("ffn.gate.bias"), config["num_experts_per_tok"])
            total = scores[picks].sum() if config["norm_topk_prob"] and len(picks) > 1 else 1
            for pick in picks:
                weight = scores[pick] / total * config["routed_scaling_factor"]
                result[token] += weight * network(f"ffn.experts.{pick}", x[token])
        return result
