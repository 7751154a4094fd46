"""Planning a fit, running it, and keeping its state."""
