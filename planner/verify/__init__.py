"""The confirming run: real processes load real bytes, and an independent checker holds them to the plan."""
