"""What a simulated service reports."""
