"""WGSL code generation: index arithmetic, expression and stage emitters, and shared templates."""
