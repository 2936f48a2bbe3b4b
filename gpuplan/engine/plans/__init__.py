"""The plans of a language model's steps: their keys, the choice among compiled ones, and background compilation."""
