"""The collectives and their schedules. Nothing here does I/O."""
