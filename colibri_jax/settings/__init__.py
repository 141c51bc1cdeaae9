"""Every setting, how it is parsed, and where its value comes from."""
