"""Models' own layers that predict further tokens."""
