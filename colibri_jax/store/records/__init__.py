"""What runs leave on disk for later ones: KV pages, chats and routing.

Each file is written under another name and then renamed, so a kill leaves the old one or the new one. A damaged
record is reported and never used. File locks keep other processes out of a session's folder; nothing here locks
between threads, so each record has one thread at a time.
"""
