"""The ODE with the noise of SGD, to order 1/N."""
