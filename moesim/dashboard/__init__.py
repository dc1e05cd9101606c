"""The web page: a thin front on the same functions as the command line."""
