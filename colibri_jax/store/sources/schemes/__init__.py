"""Quantized safetensors: each scheme joins a matrix's values and scales into one ordinary tensor."""
