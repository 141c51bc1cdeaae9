"""OpenAI's routes that make and edit pictures."""
