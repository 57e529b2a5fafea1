"""Seeded faults against elastic training, which must end with one undisturbed process's weights.

| file | job |
| --- | --- |
| `__main__.py` | runs a native job and one under DDP, and prints what befell them |
| `supervisor.py` | starts a job's nodes, orders its faults, and judges the outcome |
| `node.py` | a node's loop, and the phases at which it signals itself |
| `native.py`, `under_ddp.py` | a model each, on some ranks or in one process |
"""
