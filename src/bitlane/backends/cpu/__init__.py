"""The `cpu` device: native kernels on the executor's threads."""
