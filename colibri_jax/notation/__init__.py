"""Sizes, tables and URLs as people write and read them."""
