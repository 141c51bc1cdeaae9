"""The arithmetic, behind one seam: a `Backend`. Each operation is plain JAX in `reference`, and C++ in `cpu`."""
