"""English text of any length, without a download: Python's own language reference."""

from itertools import cycle, islice
from pydoc_data.topics import topics

from colibri_jax.api.model import Model, runtime_of

CHAPTERS = "execmodel", "objects", "types", "compound", "specialnames"
SLICE_WORDS = 256


def prose(words: int, skip: int = 0) -> str:
    """It starts over after some 25,000 words."""
    every = (word for name in cycle(CHAPTERS) for word in topics[name].split() if any(map(str.isalnum, word)))
    return " ".join(islice(every, skip, skip + words))


def prose_tokens(model: Model, count: int, skip: int = 0) -> list[int]:
    """From word `skip` on. A model without a tokenizer gets made-up ids."""
    if (tokenizer := runtime_of(model).prompts.tokenizer) is None:
        return [index * index % runtime_of(model).prompts.vocabulary for index in range(skip, skip + count)]
    tokens: list[int] = []
    words = min(SLICE_WORDS, model.plan.context)
    while len(tokens) < count:  # In slices: tokenizing takes hundreds of bytes for each token.
        tokens += tokenizer.encode_within(" " + prose(words, skip)) if tokens else tokenizer.encode(prose(words, skip))
        skip += words
    return tokens[:count]
