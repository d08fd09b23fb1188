"""Direct preference optimization on packed pairs."""
