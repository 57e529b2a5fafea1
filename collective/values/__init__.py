"""Users' values, taken apart into dense arrays and plain data, and put together again."""
