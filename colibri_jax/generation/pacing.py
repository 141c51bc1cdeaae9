"""Divide a pass among the jobs, so that long prompts do not hold running answers up."""

from collections.abc import Mapping

from colibri_jax.generation.jobs import Job

# A pass that mixes prompts with running answers aims to take this long, or this many passes without prompts.
MIXED_PASS_S, MIXED_PASSES = 0.25, 4
LEAST_PROMPT_TOKENS = 16  # In such a pass, however slow it is.

TokenCounts = dict[Job, int]  # How many tokens each job has in a pass.


class Pacer:
    def __init__(self) -> None:
        self.decode_s = 0.0  # The time of the latest pass without prompts.
        self._prompt_tokens = float(LEAST_PROMPT_TOKENS)  # For the next mixed pass.

    def divide(self, lacking: Mapping[Job, int], chunk_tokens: int) -> TokenCounts:
        """A token for each answer. Prompts divide the rest evenly, and get little while answers wait for the pass."""
        decoding = sum(job.is_decoding for job in lacking)
        room = min(chunk_tokens, decoding + int(self._prompt_tokens)) if decoding else chunk_tokens
        counts: TokenCounts = {}
        for served, job in enumerate(sorted(lacking, key=lacking.__getitem__)):
            even_part = -(-room // (len(lacking) - served))
            if count := min(lacking[job], even_part):
                counts[job] = count
                room -= count
        return counts

    def learn(self, prompt_tokens: int, all_tokens: int, pass_s: float) -> None:
        """From a pass of several jobs."""
        if not prompt_tokens:
            self.decode_s = pass_s
        elif prompt_tokens < all_tokens and prompt_tokens == int(self._prompt_tokens):
            growth = min(max(MIXED_PASS_S, MIXED_PASSES * self.decode_s) / pass_s, 2)
            self._prompt_tokens = max(prompt_tokens * growth, LEAST_PROMPT_TOKENS)
