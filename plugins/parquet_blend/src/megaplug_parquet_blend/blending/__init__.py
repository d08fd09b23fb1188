"""Which sample of which source stands at an index."""
