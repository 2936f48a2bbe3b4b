"""Device calibration, microbenchmarks and the kernel tuner."""
