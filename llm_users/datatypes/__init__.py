"""The types that all layers share: what is sent, what comes back, and what is known of a run."""
