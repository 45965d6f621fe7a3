"""Has a language model write, for the kinds that reason before they score."""
