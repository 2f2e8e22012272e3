"""The building blocks of the solvers: pytrees, statuses, and arithmetic on log-weights."""
