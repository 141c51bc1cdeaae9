"""Read a trace, judge it, and replay it through other caches."""
