"""Models from the Hugging Face Hub, and stores from a URL."""
