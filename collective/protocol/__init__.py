"""What the nodes say to one another, and the rules by which each reacts.

Every machine here takes an event and returns effects. None does I/O, reads a clock or knows of a
thread, so that all of them are tested without sockets. The coordinator applies the effects.
"""
