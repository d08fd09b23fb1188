"""Raw text for the recipes that train on Megatron's own rows."""
