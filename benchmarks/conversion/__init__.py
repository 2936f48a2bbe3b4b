"""Parts of `benchmarks.convert`: the tokenizer, RoPE, tensor names, and the model families."""
