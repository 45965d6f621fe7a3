"""From text in a policy's chat template back to a conversation."""
