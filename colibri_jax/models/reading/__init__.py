"""Help with the headers of sources, beyond `header.py`."""
