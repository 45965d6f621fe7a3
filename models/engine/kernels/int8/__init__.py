"""The kernels of `w8a8`: int8 inputs and weights, after a Hadamard rotation of both."""
