"""The optimizer: compiles a logical graph and a device profile into a plan, without accessing a device."""
