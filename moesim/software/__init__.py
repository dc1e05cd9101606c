"""Training frameworks, one data file each."""
