"""Moves blocks between disk, host and device, and knows nothing of what is in them."""
