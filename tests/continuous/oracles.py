"""The Gaussian's closed forms in 60 digits, from the textbook formulas and with no eigenvectors."""

import mpmath
import numpy as np


class Exact:
    """A Gaussian and a quadratic loss. Use it inside `mpmath.workdps`."""

    def __init__(self, mean, covariance, matrix, vector, constant):
        self.mean, self.covariance, matrix, self.vector = (
            mpmath.matrix(np.asarray(x).tolist()) for x in (mean, covariance, matrix, vector)
        )
        self.matrix, self.constant = (matrix + matrix.T) / 2, mpmath.mpf(constant)
        self.precision = self.covariance**-1

    def tilt(self, t):
        covariance = (self.precision - t * self.matrix) ** -1
        return covariance * (self.precision * self.mean + t * self.vector), covariance

    def risk(self, mean, covariance):
        at_mean = (mean.T * (self.matrix * mean / 2 + self.vector))[0] + self.constant
        return at_mean + trace(self.matrix * covariance) / 2

    def kl(self, mean, covariance):
        step, ratio = mean - self.mean, self.precision * covariance
        distance = (step.T * self.precision * step)[0]
        return (trace(ratio) - len(mean) - mpmath.log(mpmath.det(ratio)) + distance) / 2

    def worst_case(self, gamma, guess):
        """(risk, beta, mean, covariance). The root is unique, so a poor guess only fails."""
        root = mpmath.cholesky(self.covariance)
        top = max(max(mpmath.eigsy(root.T * self.matrix * root, eigvals_only=True)), 0)

        def miss(log_excess):
            return mpmath.log(self.kl(*self.tilt(1 / (top + mpmath.exp(log_excess)))) / gamma)

        start = mpmath.log(mpmath.mpf(float(guess)) - top)
        beta = top + mpmath.exp(mpmath.findroot(miss, (start, start + 1e-6), tol=1e-70))
        law = self.tilt(1 / beta)
        return self.risk(*law), beta, *law


def trace(matrix):
    return mpmath.fsum(matrix[i, i] for i in range(matrix.rows))


def floats(value):
    return np.array(value.tolist(), float).squeeze() if hasattr(value, "rows") else float(value)
