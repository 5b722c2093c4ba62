"""Device facts, compiling and launching. CuPy and the driver are imported on first use."""
