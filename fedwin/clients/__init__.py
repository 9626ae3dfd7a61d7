"""A hospital: the ClientApp, its data, its training, its private state and its one exit."""
