"""The executor in plain asyncio and NumPy, for machines without the C core.

It puts the same bytes on a TCP connection as the C core does, and computes the same bits.
"""

from collective.transport.python_executor.executor import PythonExecutor

__all__ = ["PythonExecutor"]
