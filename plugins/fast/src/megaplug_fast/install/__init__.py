"""Put the fused branches into Core's models. `hybrid` and `gpt` say where, and `forward` runs a branch there."""
