"""The spec language: YAML and a checkpoint in, a logical graph out."""
