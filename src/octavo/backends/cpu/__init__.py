"""The CPU back end: NumPy buffers, and C++ kernels for each instruction set."""
