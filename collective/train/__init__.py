"""What a training loop needs, built on the client's public calls."""

from collective.train.state import sync_state

__all__ = ["sync_state"]
