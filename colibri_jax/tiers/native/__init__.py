"""The host tier in C++, so that a jitted function can lease blocks with no Python between its layers.

`slots` is the slot table and its eviction, `reads` the queue, and `files` the reading itself. `tier` joins them under
one lock. `walk` is a pass's use of that, and `handlers` lets XLA call it. `library.py` loads it all, and `in_step.py`
has the calls for jitted functions.
"""
