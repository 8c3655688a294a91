"""The routes that speak a dialect."""
