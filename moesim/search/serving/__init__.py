"""`search`, `sweep` and `what-if` for serving scenarios."""
