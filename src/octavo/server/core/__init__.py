"""What every route shares: the budget, jobs, connections and metrics."""
