"""Models on disk: the manifest, import from safetensors and GGUF, and block readers.

A store appears under its name whole or not at all, and one process at a time writes it (`importing/staging.py`).
Its manifest has a checksum for every block, and reads leave nothing in the page cache unless the mmap reader is
chosen. One thread locates and opens a store; after that, any thread may read it. `Store` lists what they share.
"""
