"""Jitted operations that outlive a test, since compiling the reference takes far longer than running it."""

import functools

import jax


@functools.cache
def jitted(ops, name, **options):
    """`jax.jit` alone would take the methods of two equal `ops` for different functions."""
    return jax.jit(getattr(ops, name), **options)
