"""Moves blocks between disk, host and device, and knows nothing of what is in them.

`tiers.Tiers` is the way in. The host `pool` is C++, in `native/`: the slot table, eviction, leases, prefetches and the
read queue. A jitted function leases from it through a `walk`, and Python through `Tiers.fold`, which also serves the
`device/` tier. `residence` loads the hot blocks, and `reads`, `pressure` and `filler` add threads.

Invariants
    Bytes are entered in the ledger before they are touched; the pool keeps within what the ledger leaves it. A slot is
    pinned for as long as a read, an upload or a computation uses it, and a pinned slot is never evicted. A block that
    has a host slot and no read is whole. The pool has its own lock. Every change to the ledger or to the device tier is
    made with `Tiers.lock` held, which is taken after the engine's turn and before the pool's. Neither is held while
    compute or a read runs.

Threads
    The *driving thread* is whichever holds the engine's turn. It may call anything. It alone leases blocks, changes
    the device tier, calls a policy and writes the trace. While it waits for a jitted call, that call leases in its
    place, on whichever thread runs it.

    The *watcher* calls `Residence.allow`, which evicts from the host pool. When it finds the turn free it takes it,
    and is the driving thread for that time.

    The *filler* calls `Tiers.offer`, which reads blocks into free host slots.

    The *readers* write into the slots that they are given. They never take `Tiers.lock`, so its holder may wait for
    them.

    The server's *event loop* takes no lock and changes nothing. It reads `traffic`, `read_bytes`, `totals`, and the
    pools' `committed_bytes` and `present`. Each may be a moment old, and they need not agree with each other.

tests/tiers/test_threads.py asserts these rules, and test_sanitizers.py those of the C++.
"""
