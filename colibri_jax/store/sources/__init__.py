"""Models as they come: GGUF files and folders of safetensors."""
