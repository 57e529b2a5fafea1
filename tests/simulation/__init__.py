"""A deterministic simulation of whole jobs: `python -m tests.simulation`, or `make simulate`.

The product runs unchanged, from `Client` down to its socket calls, with the Python executor. What
lies below that is modelled, and takes all of its choices from one seed.

    scheduler.py   the virtual clock, and an event loop for each process
    tcp.py         sockets, delay, loss, back-off, resets and cut links
    system.py      processes, and the seams at which the product meets the models
    world.py       what all kinds of job share: their processes, and a director
    program.py     what the ranks do
    incidents.py   what is done to them
    job.py         one seed's job, from its layout to its end
    checks.py      what must hold of the job's history
    guests/        a second kind of job, with guests, a topic and a queue
"""
