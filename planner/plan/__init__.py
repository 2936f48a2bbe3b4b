"""The plan data structures, the planning target and the planner's errors."""
