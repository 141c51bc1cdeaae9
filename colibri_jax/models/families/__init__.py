"""One file for each family: its config, its weights and its layer."""
