"""Models as they come: GGUF files and folders of safetensors.

A `Source` is made from headers alone, and no length or name in them is trusted. It is immutable and holds no file
open, so any thread may read its tensors.
"""
