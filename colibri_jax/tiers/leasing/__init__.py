"""Brings blocks to where compute reads them: those that are needed now, and those that are likely to be next."""
