"""The plan, the planner that applies it, and readers of the files that a plan names."""
