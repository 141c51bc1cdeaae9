"""Model families: what weights each has, and the pure functions of its layers."""
