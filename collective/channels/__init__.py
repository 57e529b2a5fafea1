"""Topics and queues, which carry values between processes that are not in lockstep.

`topic.py` and `queue.py` are the users' handles, and `hub.py` is the actor behind them. The rules
are in machines with no I/O: `history.py`, `outbox.py`, `inbox.py`, and the orchestrator's tracker.
"""
