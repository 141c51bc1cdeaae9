"""Model families: what weights each has, and the pure functions of its layers.

`family.py` is all that the engine knows of a model. `families/` has one file for each family, which composes its layer
from the shared parts: `transformer`, `feed_forward` and `mixture` here, and those in `mixers/`, `streams/`, `ngrams/`
and `kin/`. `encoders/` has the models that take whole texts, and `abilities.py` says what each kind can do.
"""
