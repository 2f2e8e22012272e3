"""The robustness report."""
