"""The arithmetic, behind one seam: a `Backend`. Each operation is plain JAX in `reference`, and C++ in `cpu`.

All of it is pure, and any thread may call it. The C++ kernels run on threads of their own, never on XLA's.
"""
