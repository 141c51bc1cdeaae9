"""A tokenizer rebuilt from Mistral's tekken.json, which holds tiktoken's ranks and the rule that cuts words."""

from pathlib import Path

from colibri_jax.errors import ModelError
from colibri_jax.text.backend import Json, added_token, bos_processor
from colibri_jax.text.sources.from_tiktoken import merges_of, vocabulary_of
from colibri_jax.text.sources.pre_tokenizers import byte_level_bpe, with_pattern
from colibri_jax.text.sources.small_files import damaged

NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
MOST_SPECIAL_TOKENS = 1 << 16


def tokenizer_from_tekken(path: Path, tekken: Json) -> Json:
    """The special tokens have the first ids, and the ranks follow them."""
    if not tekken.get("special_tokens"):
        raise ModelError(f"{path} does not name its special tokens. Add a tokenizer.json, or use a GGUF of the model.")
    try:
        config = tekken["config"]
        pattern, special_count = config["pattern"], config["default_num_special_tokens"]
        if type(special_count) is not int or special_count not in range(MOST_SPECIAL_TOKENS):
            raise damaged(path, f"default_num_special_tokens is no whole number from 0 to {MOST_SPECIAL_TOKENS - 1}")
        if type(config["default_vocab_size"]) is not int:
            raise damaged(path, "default_vocab_size is no whole number")
        named = {entry["rank"]: str(entry["token_str"]) for entry in tekken["special_tokens"]}
        special = {named.get(rank, f"<SPECIAL_{rank}>"): rank for rank in range(special_count)}
        entries = tekken["vocab"][: config["default_vocab_size"] - special_count]
        ranks = vocabulary_of(path, (f"{entry['token_bytes']} {entry['rank']}" for entry in entries))
        bos = NAMED_TOKENS["bos_token"]
        post_processor = bos_processor(bos, special[bos])
    except (LookupError, TypeError) as error:
        raise damaged(path, f"a field is missing or of the wrong type ({error!s:.80})") from None
    vocab = {token: special_count + rank for token, rank in ranks.items()} | special
    return {
        "version": "1.0",
        "added_tokens": [added_token(token, rank, is_special=True) for token, rank in special.items()],
        "post_processor": post_processor,
        **byte_level_bpe(with_pattern(pattern), vocab, merges_of(ranks)),
    }
