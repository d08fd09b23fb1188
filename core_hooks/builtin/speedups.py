"""What `speedups=auto` tries on the models that Bridge builds by itself: Hugging Face folders, and its own recipes."""

BRIDGE_SPEEDUPS = (
    "fused_loss",
    "fused_products",
    "host_batch",
    "merged_rows",
    "short_attention",
    "fused_adam",
    "fused_mlp",
    "fused_gdn",
    "fused_attention",
    "fused_mamba",
    "fused_scan",
    "fused_experts",
    "cuda_graphs",
)
