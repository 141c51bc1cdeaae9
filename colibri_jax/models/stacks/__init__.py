"""Stacks: layers that take one whole picture or text at a time, and keep no cache between requests.

A stack shows its whole computation as ordinary Python over a `Runner`, which jits each function and lends it a layer's
weights. `towers/` turn pictures into a language model's vectors, and `painting/` has the stacks that make pictures.
"""
