"""A GPU's tier on an NVIDIA card, where the whole step runs: its streams, and the handlers that lease within one."""
