"""Matrix products with epilogues, on QuACK. They run on Hopper only."""
