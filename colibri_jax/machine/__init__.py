"""Probes of memory, cgroups, processors and disks.

A probe asks the system anew at each call, so any thread may call it. Most take a `root`, under which a test can lay
out another machine's /proc and /sys. `cuda.Pinner` has state and no lock: one thread at a time may use it.
"""
