"""Every encoding, by name."""

from colibri_jax.formats import floats, k_quants, scaled

ENCODINGS = {encoding.name: encoding for module in (floats, scaled, k_quants) for encoding in module.ENCODINGS}
