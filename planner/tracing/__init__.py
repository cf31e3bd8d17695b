"""From a model and a layout to a plan: build the real layers on the meta device, and watch their loaders."""
