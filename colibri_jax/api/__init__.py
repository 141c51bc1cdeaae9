"""`load`, `Model` and their results: the one door for users, the command line, the server and the lab."""
