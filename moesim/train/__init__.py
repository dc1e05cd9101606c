"""One training step: the plan, its schedule, its chunks and its memory."""
