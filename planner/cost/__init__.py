"""What a placement costs: memory, traffic and time, and the search for the best layout."""
