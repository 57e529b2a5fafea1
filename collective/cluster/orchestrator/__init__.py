"""The service at the coordinator address: rendezvous, membership and the store."""

from collective.cluster.orchestrator.service import query_status, serve

__all__ = ["query_status", "serve"]
