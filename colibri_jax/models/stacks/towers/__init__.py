"""Vision towers, one file each. `tower.py` has what they give the engine."""
