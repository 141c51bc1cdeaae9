"""`python -m colibri_jax` is the `colibri` command."""

import sys

from colibri_jax.cli.main import main

sys.exit(main())
