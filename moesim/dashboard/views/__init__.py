"""One module for each page, and for each tab that is a job of its own."""
