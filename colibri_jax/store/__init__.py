"""Models on disk: the manifest, import from safetensors and GGUF, and block readers."""
