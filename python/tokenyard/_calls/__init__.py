"""Dispatch and combine: their arguments and results, gradients, and operators."""
