"""The service at the coordinator address: rendezvous, membership and the store."""
