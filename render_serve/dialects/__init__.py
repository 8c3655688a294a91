"""One folder for each API, with its reader, its writer and its schema."""
