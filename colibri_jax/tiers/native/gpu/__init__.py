"""The tier in a GPU's memory, over the host's: its slots, heat, leases and migration, whichever API drives the GPU.

`../cuda` and `../vulkan` each give it a link, and compute with what it lends. `tiers/device` is its plain twin, for any
other device that JAX has.
"""
