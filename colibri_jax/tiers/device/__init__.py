"""The tier in a device's own memory, and the copies between it and the host tier."""
