"""C++ kernels for the CPU: one extension for each instruction set, and their launchers."""
