"""Text in and out: the tokenizer, the chat template and the stream of generated text."""
