"""What the collectives share: checked arguments, and how the ranks' calls are compared."""
