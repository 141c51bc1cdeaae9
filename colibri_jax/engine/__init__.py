"""Where the pure model meets the tiers: the step loop, the KV cache, sampling and generation."""
