"""The `colibri` command: one file for each subcommand, and the only place that prints.

Each subcommand's module has `add_flags(parser)` and `main(arguments)`, and is imported only when it is needed. Results
go to standard output; logs and progress go to standard error. A `ColibriError` becomes one message and exit status 1.
"""
