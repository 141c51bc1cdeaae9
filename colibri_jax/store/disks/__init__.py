"""A store on several disks, in stripes or mirrors.

With stripes each block is on one disk, which the manifest records. With mirrors each disk has every block, and the
choice among them is made when the store is opened. One thread arranges and measures disks. Only `Mirrors` is used
by the reading threads.
"""
