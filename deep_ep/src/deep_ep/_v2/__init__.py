"""The parts that V2's and V2.5's buffers share."""
