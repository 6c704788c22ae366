"""Plain helpers that know nothing of storage or tensors. They import nothing else of ours."""
