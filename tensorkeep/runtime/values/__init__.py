"""The values that are not tensors: which are containers, and which need a codec."""
