"""Chat templates in sandboxed Jinja."""
