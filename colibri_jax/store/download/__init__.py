"""Models from the Hugging Face Hub, and stores from a URL.

A file gets its final name only when it is complete. There are two retry loops, since the servers differ: `Origin`
serves a running model, so it gives up soon and fails the reads queued behind; a download from the Hub resumes for as
long as it makes progress, and waits while the Hub is busy. Any thread may fetch from an `Origin`. One thread at a time
may download from the Hub, because `to_cache` changes a global setting of its client.
"""
