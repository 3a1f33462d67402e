"""A Hexagon DSP that serves concat and copy. It runs under QEMU; it has not run on hardware."""
