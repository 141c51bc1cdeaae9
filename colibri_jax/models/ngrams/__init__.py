"""Layers that look up the latest few tokens in a very large table."""
