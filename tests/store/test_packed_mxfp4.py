"""The encoding of Kimi K3's experts."""

import numpy as np
from safetensors.numpy import save_file

from colibri_jax.models.header import Fields
from colibri_jax.store.sources.from_safetensors import read_safetensors
from colibri_jax.store.sources.schemes.packed_mxfp4 import compressed_tensors
from colibri_jax.store.sources.source import by_name, read_floats

MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def test_a_byte_holds_two_neighbours_and_32_share_a_power_of_two(tmp_path):
    random = np.random.default_rng(0)
    codes, powers = random.integers(0, 16, (5, 96), np.uint8), random.integers(-9, 3, (5, 3))
    stored = {"w.weight_packed": codes[:, ::2] | codes[:, 1::2] << 4, "w.weight_scale": (powers + 127).astype(np.uint8)}
    save_file(stored, path := tmp_path / "model.safetensors")
    scheme = compressed_tensors(Fields({"format": "mxfp4-pack-quantized"}, "config.json"))
    ((tensor, replaced),) = scheme.join(by_name(read_safetensors(path)))
    assert (tensor.name, tensor.encoding, set(replaced)) == ("w.weight", "mxfp4", set(stored))
    expected = np.where(codes < 8, 1, -1) * MAGNITUDES[codes % 8] * np.repeat(2.0**powers, 32, axis=1)
    np.testing.assert_array_equal(read_floats(tensor, 0, 5), expected)
