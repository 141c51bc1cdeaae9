"""Weight encodings: their byte layouts, and how to dequantize and quantize them."""
