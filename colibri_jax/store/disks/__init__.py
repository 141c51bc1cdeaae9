"""A store on several disks, in stripes or mirrors."""
