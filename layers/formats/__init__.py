"""Weight formats. Each describes its stored tensors; `layers.loading` cuts them all the same way."""
