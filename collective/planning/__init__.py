"""How a call becomes one node's program: topology, schedules, tuning and lowering. No I/O."""
