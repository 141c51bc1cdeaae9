"""A tokenizer and its chat template, from each kind of file that holds one."""
