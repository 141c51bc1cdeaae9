"""Several residual streams in place of one."""
