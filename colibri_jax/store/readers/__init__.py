"""From a block on disk to a slot in memory."""
