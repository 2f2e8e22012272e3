"""Generalization gaps: their decompositions, and the laws that an algorithm induces."""
