"""Layers with a few channels on one side, such as stems and heads. The other fills the lanes."""
