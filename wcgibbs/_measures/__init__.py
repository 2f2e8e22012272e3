"""Measures, their supports, and the divergences between them."""
