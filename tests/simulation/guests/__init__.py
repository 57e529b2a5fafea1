"""Simulated jobs with guests, a topic and a queue: `python -m tests.simulation --kind guests`.

seams.py       small sizes, stand-ins for DTensors, and counts of how values travel
values.py      the versions and the items
program.py     what the trainers and the guests do
incidents.py   what is done to them
job.py         one seed's job, from its layout to its end
history.py     what happened in it
checks.py      what must hold of that
"""
