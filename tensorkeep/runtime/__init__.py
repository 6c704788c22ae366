"""Tensors of any framework as host bytes, and back."""
