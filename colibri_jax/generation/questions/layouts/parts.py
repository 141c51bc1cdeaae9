"""What the layouts that score a marker for each option share."""

import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.generation.prompts import Prompts
from colibri_jax.generation.questions.sheets import Distribution
from colibri_jax.generation.window import TooLongError


def marker_id(prompts: Prompts, spelling: str) -> int:
    """Of a special token that the layout places itself."""
    token = prompts.text_tokenizer.special_id(spelling)
    if token is None or token >= prompts.vocabulary:
        raise ModelError(f"This model needs the special token {spelling}, which it lacks. Check its tokenizer's files.")
    return token


def plain_tokens(prompts: Prompts, text: str) -> list[int]:
    """With no special token but the unknown one. A Unigram vocabulary has some as pieces, which escaping leaves."""
    tokenizer, tokens = prompts.text_tokenizer, list[int]()
    for token in tokenizer.encode_within(tokenizer.as_text(text)):
        spelling = tokenizer.special_spelling(token)
        if spelling and spelling != tokenizer.named_tokens.get("unk_token"):
            tokens += [piece for character in spelling for piece in tokenizer.encode_unspaced(character)]
        else:
            tokens.append(token)
    return prompts.token_ids(tokens) if tokens else []


def softmax(scores: NDArray[np.float32], temperature: float) -> Distribution:
    logits = scores.astype(np.float64) / temperature
    weights: Distribution = np.exp(logits - logits.max())
    return weights / weights.sum()


def no_room_for_state(subject: str, tokens: int, context: int) -> TooLongError:
    """`subject` ends in its verb."""
    message = (
        f"{subject} {tokens} tokens, which leaves no room for the state in a context of {context}. Give fewer or "
        "shorter options, or raise --context."
    )
    return TooLongError(message, tokens + 1, context)
