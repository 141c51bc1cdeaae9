"""Pictures as users give them, and as they stand in a prompt. Knows no model.

Making a `Picture` reads only its header, so any thread may do that within a request's own memory. Whoever decodes one
must first have drawn its `decoding_bytes`. Pillow is imported on first use.
"""
