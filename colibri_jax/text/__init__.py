"""Text in and out: the tokenizer, the chat template and the stream of generated text.

Only the template, or a text marked `Trusted`, can put a special token into a chat prompt. Streams and parsers give
the same text however an answer is cut into pieces. Threads may share a `Tokenizer`, which does not change once it is
made. A stream or a parser holds the state of one answer, and belongs to one thread.
"""
