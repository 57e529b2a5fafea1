"""What each launcher's environment means, and how nodes meet when it gives them no address."""
