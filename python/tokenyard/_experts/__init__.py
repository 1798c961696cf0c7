"""The experts' arithmetic, and the call that runs a whole layer."""
