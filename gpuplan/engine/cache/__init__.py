"""KV cache pages, recurrent state slots and prefix caching."""
