"""The parts of `HybridEPBuffer`."""
