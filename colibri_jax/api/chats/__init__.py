"""From a conversation, with its tools and its schema, to answers and their parsers.

`Model.generate` and every route of the server come this way, so they give the same answer. Start at `answers.py`.
"""
