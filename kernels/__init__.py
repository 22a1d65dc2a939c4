"""GPU kernels with their launchers, and the geometry that they share with the CPU's. Importing this loads no Triton."""
