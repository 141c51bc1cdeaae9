"""What the compiled back ends check and work out before they attend within texts."""

from jax import Array

from colibri_jax.kernels.operands import Relative


def check_shapes(
    queries: Array, keys: Array, values: Array, spans: Array, head_width: int, relative: Relative | None
) -> None:
    """The kernels trust these, and would read outside an array that breaks them."""
    rows, width = queries.shape
    if keys.shape != values.shape or keys.shape[1] % head_width or width % keys.shape[1] or spans.shape != (rows, 2):
        raise ValueError(
            f"Queries {queries.shape}, keys {keys.shape}, values {values.shape} and spans {spans.shape} do not fit "
            f"each other, with heads of {head_width} values."
        )
    if relative:
        of_keys, of_queries, of_buckets = (array.shape for array in relative)
        if of_keys != of_queries or of_keys[1:] != (width,) or relative.buckets.size % 2 == 0:
            raise ValueError(
                f"Relative keys {of_keys} and queries {of_queries} must both have rows of {width} values, and the "
                f"buckets {of_buckets} must be odd in number."
            )


def reach(limit: int | None, queries: Array, keys: Array) -> int:
    """`behind` or `ahead` as a number. No query is further from a key than there are rows."""
    rows = max(len(queries), len(keys))
    return rows if limit is None else min(limit, rows)
