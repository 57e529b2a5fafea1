"""Seeded faults against jobs that check every value. `python -m tests.chaos --help` says more.

| file | runs in | job |
| --- | --- | --- |
| `__main__.py` | the run | starts the jobs side by side, and shows their progress |
| `report.py` | the run | the figures |
| `layouts.py` | a job's supervisor | the shapes of the jobs, and their hosts |
| `job.py` | a job's supervisor | starts the processes, and waits for what they report |
| `supervisor.py` | a job's supervisor | the order of the faults |
| `faults.py` | a job's supervisor | each kind of fault, and what it may cost |
| `outcomes.py` | a job's supervisor | judges the errors that the ranks saw |
| `leaks.py` | a job's supervisor | the memory, threads and descriptors of long-lived processes |
| `launch.py` | a new process | enters its host, and takes its role |
| `node.py` | a node | drives its ranks, and handles signals |
| `rank.py` | a node | the elastic loop of one rank |
| `steps.py` | a node | the calls of one step, and their right values |
| `waiting.py` | a node | the ways to wait for a call, and to give up waiting |
| `events.py` | a node | its reports |
| `plants.py` | a node | bugs that the run must find |

`training/` is a run of its own, against `train.Elastic`.
"""
