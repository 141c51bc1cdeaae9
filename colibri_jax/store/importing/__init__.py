"""From a source to a store, which appears whole or not at all; and its repair.

`conversion` plans from headers alone. All writing happens under the store's file lock (`staging.writing`), driven by
the calling thread, in memory that `building.import_bytes` bounds. An interrupted import resumes from its journal.
"""
