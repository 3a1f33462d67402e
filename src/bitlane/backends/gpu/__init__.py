"""GPUs: one set of gates, plans and kernel source, under a driver for each vendor and for the host."""
