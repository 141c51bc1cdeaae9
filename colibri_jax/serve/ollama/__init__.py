"""The wire format of Ollama's API."""
