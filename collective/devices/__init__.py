"""Where arrays live, and the arithmetic on them: CPU and CUDA behind one interface."""
