"""Gaussian averages of the activation function."""
