"""Time and memory: of one kernel, for the search, and of a whole program, for the plan's estimate."""
