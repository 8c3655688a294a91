"""Other servers as we see them: one client, and one file for each engine."""
