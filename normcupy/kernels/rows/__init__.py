"""The row norms: RMSNorm and LayerNorm. Nothing here is public."""
