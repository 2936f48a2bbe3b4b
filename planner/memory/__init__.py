"""Buffer assignment and weight offloading."""
