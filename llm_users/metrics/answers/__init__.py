"""What several loads or runs show together: a capacity, a change, or the best set-up."""
