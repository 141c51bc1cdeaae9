"""How each kind of model becomes a store. Other packages come in through `store.locate`.

Locating reads headers only, and `Located.open` does every download of weights, import and copy. So a plan can refuse
a model before any of that starts. No state is shared, and any thread may call it.
"""
