"""Storage layouts and quantization formats of device buffers."""
