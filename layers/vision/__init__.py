"""Vision towers and their projectors, as layers that are split and loaded like any other. They have no forward."""
