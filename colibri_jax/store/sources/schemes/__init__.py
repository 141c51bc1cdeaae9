"""Quantized safetensors: each scheme joins a matrix's values and scales into one ordinary tensor.

Joining reads headers only; values are read later, some rows at a time. Any thread may read a joined tensor.
"""
