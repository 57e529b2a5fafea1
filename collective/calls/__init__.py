"""The only state that threads share: each rank's queue of calls, and each group's plans.

Nothing here takes a lock. A signal handler may interrupt a caller at any point and then wait for
the actors, so they must never wait for that caller. Races are decided by single operations on
dicts, sets and iterators, which the interpreter makes atomic.
"""
