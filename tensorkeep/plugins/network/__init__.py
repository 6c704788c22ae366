"""What the cloud plugins share: HTTP that is built for moving tensors. Not a plugin itself."""
