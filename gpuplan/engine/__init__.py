"""The inference engine: the one generation loop, with its scheduler, model runner, caches and sampler."""
