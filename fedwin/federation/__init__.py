"""What the server and the sites share: messages, tensors, and how they are combined."""
