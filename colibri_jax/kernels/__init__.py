"""Each operation as plain JAX (`reference`) and as its fast twin in C++ (`cpu`)."""
