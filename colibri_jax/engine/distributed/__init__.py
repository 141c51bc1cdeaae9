"""Experts that other devices or other hosts compute."""
