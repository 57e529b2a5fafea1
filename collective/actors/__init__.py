"""The actors of one node. They share one loop, on a thread of its own, which is their mailbox.

Callers' threads touch only a `Member` and its `Call`s; all else here runs on that loop.
"""
