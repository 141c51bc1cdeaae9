"""`load`, `Model` and their results: the one door for users, the command line, the server and the lab.

A `Model` takes one call at a time, under its own lock. The front ends get what users do not from `runtime_of(model)`.
"""
