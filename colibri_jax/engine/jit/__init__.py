"""The jitted functions of a model, and their executables on disk."""
