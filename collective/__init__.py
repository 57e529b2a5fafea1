"""An asyncio, actor-based collective-communication runtime."""
