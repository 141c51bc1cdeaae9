"""Every encoding, by name."""

from colibri_jax.formats import floats, grids, k_quants, levels, low_bits, scaled

ENCODINGS = {
    encoding.name: encoding
    for module in (floats, scaled, k_quants, levels, grids, low_bits)
    for encoding in module.ENCODINGS
}
