"""The spec language's built-in functions and operators, one module per family."""
