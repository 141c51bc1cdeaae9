"""A random granitemoe whose layers are as small as they can be, so that nearly all of its time is bookkeeping."""

from pathlib import Path

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

WIDTH, HIDDEN_WIDTH, VOCABULARY, TOP_K = 64, 32, 256, 8


def write_model(path: Path, layers: int, experts: int) -> Path:
    """Every other layer has larger experts, as in most GGUF mixes."""
    writer, random = gguf.GGUFWriter(path, "granitemoe"), np.random.default_rng(0)
    writer.add_block_count(layers)
    writer.add_context_length(512)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN_WIDTH)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(TOP_K)
    for add in (writer.add_attention_scale, writer.add_embedding_scale, writer.add_logit_scale):
        add(1.0)
    writer.add_residual_scale(0.1)
    _add_tokenizer(writer)

    def matrix(name: str, *shape: int, encoding: str = "Q8_0") -> None:
        kind, values = gguf.GGMLQuantizationType[encoding], random.standard_normal(shape, np.float32) / shape[-1] ** 0.5
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)

    matrix("token_embd", VOCABULARY, WIDTH)
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    for layer in range(layers):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(WIDTH, np.float32))
        for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
            matrix(f"blk.{layer}.{name}", WIDTH, WIDTH)
        matrix(f"blk.{layer}.ffn_gate_inp", experts, WIDTH, encoding="F32")
        for name in ("gate", "up"):
            matrix(f"blk.{layer}.ffn_{name}_exps", experts, HIDDEN_WIDTH, WIDTH)
        matrix(f"blk.{layer}.ffn_down_exps", experts, WIDTH, HIDDEN_WIDTH, encoding=("Q8_0", "F16")[layer % 2])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_tokenizer(writer: gguf.GGUFWriter) -> None:
    """A token for each byte, but for two that ASCII lacks: GGUF wants a merge, and a token that ends the text."""
    tokens = [*sorted(ByteLevel.alphabet())[: VOCABULARY - 2], "th", "<end>"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.NORMAL] * (VOCABULARY - 1) + [gguf.TokenType.CONTROL])
    writer.add_token_merges(["t h"])
    writer.add_eos_token_id(VOCABULARY - 1)
