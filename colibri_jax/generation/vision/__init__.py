"""Pictures in a language model's prompt. Any thread may use a `Finder`, and only the scheduler's a `Sight`."""
