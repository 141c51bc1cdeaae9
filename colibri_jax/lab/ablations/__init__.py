"""Vary settings in fresh processes, and report what changed."""
