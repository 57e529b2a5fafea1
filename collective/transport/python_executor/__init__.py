"""The executor in plain asyncio and NumPy, for machines without the C core.

It puts the same bytes on a TCP connection as the C core does, and computes the same bits.
"""
