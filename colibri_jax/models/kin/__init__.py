"""What the generations of one maker's models share."""
