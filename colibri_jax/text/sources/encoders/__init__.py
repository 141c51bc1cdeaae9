"""The tokenizers of encoders, which give the ids and the type ids that transformers gives.

Their post-processor holds the whole frame of a text or a pair. They have no chat template and no stop ids.
"""
