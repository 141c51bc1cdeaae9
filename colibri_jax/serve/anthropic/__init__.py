"""The wire format of Anthropic's API."""
