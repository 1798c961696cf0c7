"""What a group is made of: its ranks, limits, memory and placements."""
