"""A tokenizer and its chat template, from each kind of file that holds one.

Each importer returns the JSON of the `tokenizers` library, so one `Tokenizer` serves them all. No code that comes with
a model is run. There is no state, and any thread may call them.
"""
