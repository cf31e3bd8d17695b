"""One module for each `shardlens` command. Heavy imports stay inside the functions, so `--help` is instant."""
