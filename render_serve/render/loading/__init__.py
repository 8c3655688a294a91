"""A model's files and its tokenizer."""
