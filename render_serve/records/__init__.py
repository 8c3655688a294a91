"""The format that `--record` writes, and its reader. docs/record-format.md specifies both."""
