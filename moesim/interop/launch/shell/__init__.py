"""Follows a bash script without running it. What only a run would tell is marked as unknown, never guessed."""
