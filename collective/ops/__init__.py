"""One file for each collective."""
