"""One file for each kind of encoder. `../registry.py` lists them."""
