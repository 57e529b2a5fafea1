"""The three actors, which run on the runtime's thread alone.

Each owns its state and has one mailbox. They know one another only by the messages in
`messages.py`, and they know the callers' threads only by the queues in `calls/`.

- The coordinator collects the local ranks' calls, and applies the rules of `protocol/` to them.
- The node owns the executor and the connections, and runs what the coordinator has agreed.
- The lifecycle joins the job, reforms it and closes, and asks the orchestrator for the clients.
"""
