"""Host-side helpers for reports: labels of any type, and tables."""
