import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibri_jax.errors import SettingsError
from colibri_jax.notation.sizes import format_size, parse_size
from colibri_jax.settings.schema import Settings


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        ("8G", 8 << 30),
        ("8g", 8 << 30),
        (" 8 GiB ", 8 << 30),
        ("8Gi", 8 << 30),
        ("0.5G", 1 << 29),
        ("1536M", 3 << 29),
        ("8GB", 8 * 10**9),
        ("4096", 4096),
    ],
)
def test_sizes_read_as_in_docker(text, nbytes):
    assert parse_size(text) == nbytes


@pytest.mark.parametrize("text", ["", "G", "-1G", "1,5G", "1.5.1G", "8 gigs", "1e3", "nan", "9" * 5000])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(SettingsError, match="is not a size"):
        parse_size(text)


@given(st.integers(0, 1 << 50))
def test_a_printed_size_reads_back_to_three_digits(nbytes):
    assert parse_size(format_size(nbytes)) == pytest.approx(nbytes, rel=0.005)


@given(
    st.sampled_from(list(Settings.__dataclass_fields__)),
    st.text() | st.integers() | st.floats() | st.booleans() | st.lists(st.text()),
)
def test_any_value_is_taken_or_refused_by_name(name, value):
    try:
        Settings.parse({name: value})
    except SettingsError as error:
        assert str(error).startswith(f"{name}: ")
