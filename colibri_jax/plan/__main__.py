"""`python -m colibri_jax.plan` is `colibri plan`."""

import sys

from colibri_jax.cli.main import main

sys.exit(main(["plan", *sys.argv[1:]]))
