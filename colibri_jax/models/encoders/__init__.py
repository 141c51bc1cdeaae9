"""Encoders: models that take whole texts and generate nothing. They embed, rerank or decide.

`family.py` is the seam, and `tasks.py` says what a model is for. `families/` has one file for each kind of layer, and
`parts.py` what those share.
"""
