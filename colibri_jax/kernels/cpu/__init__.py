"""The C++ kernels and the Python that calls them through `jax.ffi`."""
