"""How novelty is measured, and the file that holds a model's reference for it."""
