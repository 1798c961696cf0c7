"""What all versions of the interface share."""
