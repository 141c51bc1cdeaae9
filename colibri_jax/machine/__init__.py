"""Probes of memory, cgroups, processors and disks."""
