"""What a simulation tells its user: the result, its explanation and its timeline."""
