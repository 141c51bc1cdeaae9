"""From a block on disk to a slot in memory.

A reader only cuts a block into pieces, which any threads may run in any order. It neither verifies nor retries:
`failover` does both. The caller owns the slot, and must leave it alone until every piece that started has ended.
"""
