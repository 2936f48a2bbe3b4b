"""The wgpu bindings: adapters, the device, error translation and the private cffi calls."""
