"""Typed questions about a state, each answered by a distribution over its labels. Start at `question.py`.

A decision model answers through its layout, which makes a `Sheet`; a language model answers by scoring. Nothing here
has state of its own, so any thread may call it.
"""
