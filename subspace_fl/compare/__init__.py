"""`subspace-fl compare`: many runs, chosen fairly, in one table."""
