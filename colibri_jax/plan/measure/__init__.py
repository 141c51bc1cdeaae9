"""Probes of this machine's rates, and the book that keeps them."""
