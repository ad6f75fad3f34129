"""The master's side of a run: it checks the server, sets the load, hands out jobs and stores the results."""
