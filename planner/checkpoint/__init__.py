"""Checkpoint files: headers, inspection, synthetic weights and pre-sharded export."""
