"""Weight encodings: their byte layouts, and how to dequantize and quantize them.

A row is a run of groups, and each group decodes by itself. The dequantizers here are plain JAX, and are the reference
for the kernels. All functions are pure, and any thread may call them.
"""
