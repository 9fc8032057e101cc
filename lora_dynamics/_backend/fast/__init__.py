"""The fast back end: a taped adjoint, and single kernels on the CPU."""
