"""The Gibbs algorithm: its posterior, its generalization gap, and its game with the worst case."""
