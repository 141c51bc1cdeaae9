"""Every encoding, by name."""

from colibri_jax.formats import floats, grids, k_quants, levels, scaled

ENCODINGS = {
    encoding.name: encoding for module in (floats, scaled, k_quants, levels, grids) for encoding in module.ENCODINGS
}
