"""Arrays in, arrays out: the numerical core, which knows nothing of measures."""
