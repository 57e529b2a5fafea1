"""How a user's commands reach that user's nodes on this host, with no address and no token."""
