"""How nodes find one another and agree on who is in the job."""
