"""A tensor of all experts, of which a rank stores some, and what PyTorch does with one."""
