"""Images to tokens, from their headers alone."""
