"""Graph rewrite rules. `registry.RULES` lists them in order."""
