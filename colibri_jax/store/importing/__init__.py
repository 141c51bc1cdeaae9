"""From a source to a store, which appears whole or not at all; and its repair."""
