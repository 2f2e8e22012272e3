"""The worst case within a KL ball, and the tilt that it is made of."""
