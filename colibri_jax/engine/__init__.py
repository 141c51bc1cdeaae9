"""One pass over a model: where its pure functions meet the tiers. Start at `step.py`.

Any thread may drive an `Engine`, one at a time: whoever holds its `Turn` owns the KV cache's arrays, the operands in
`Weights`, the choice of resident blocks, the policy and the prefetcher. The memory watcher is the only other thread
that takes the turn, and only while it is free. The lists of tokens and pages belong to the thread that runs the
scheduler. The `Caller` makes one jitted call at a time for the turn's holder, which waits for it. Other threads may
read counters, and nothing else.
"""
