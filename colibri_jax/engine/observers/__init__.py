"""What follows a pass without steering it: the accounts, the routing's heat, the trace and users' taps."""
