"""Moves blocks between disk, host and device, and knows nothing of what is in them.

`tiers.Tiers` is the way in. It is made of the host `pool`, the `device/` tier, the `leasing/` of their slots, the
policy's `clock` and the `accounts`. `residence` loads the hot blocks, and `pressure` and `filler` each add a thread.

Invariants
    Bytes are entered in the ledger before they are touched. A slot is pinned for as long as a read, an upload or a
    computation uses it, and a pinned slot is never evicted. A block that has a host slot and no pin is whole. Every
    change to the pools, the ledger, a lease or the prefetches is made with `Tiers.lock` held. That lock is never
    held while compute runs, and it is taken after the engine's turn and before the read queue's own lock.

Threads
    The *driving thread* is whichever holds the engine's turn. It may call anything. It alone leases blocks, changes
    the device tier and calls a policy.

    The *watcher* calls `Residence.allow`, which evicts from the host pool. When it finds the turn free it takes it,
    and is the driving thread for that time.

    The *filler* calls `Tiers.offer`, which claims free host slots and releases those of reads that have ended.

    The *readers* write into the slots that they are given and into the read queue. They never take `Tiers.lock`, so
    its holder may wait for them.

    The server's *event loop* takes no lock and changes nothing. It reads `traffic`, `read_bytes`, `totals`, and the
    pools' `committed_bytes` and `present`. Each may be a moment old, and they need not agree with each other.

tests/tiers/test_threads.py asserts these rules.
"""
