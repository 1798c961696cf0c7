"""The parts of V1's `Buffer`."""
