"""One file for each model family. Each lists its `FAMILIES`, and the registry finds them."""
