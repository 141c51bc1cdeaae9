"""The wire format of llama.cpp's own routes, which editors use to fill in the middle."""
