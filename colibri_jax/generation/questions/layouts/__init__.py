"""How each decision model is asked: a module named as `config.decider`, whose `lay_out` is a `sheets.Layout`."""
