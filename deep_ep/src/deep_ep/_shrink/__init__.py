"""`enable_shrink`: masking ranks that fail, and taking them back."""
