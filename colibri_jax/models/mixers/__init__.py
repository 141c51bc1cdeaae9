"""The ways in which a layer mixes tokens: attention of several kinds, and recurrences."""
