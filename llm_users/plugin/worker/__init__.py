"""The worker's side of a run: it sends on time what the master allows, and reports each request."""
