"""The stacks of a model that makes pictures. Start at `qwen_image.py`."""
