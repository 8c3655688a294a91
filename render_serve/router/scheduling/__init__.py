"""Which worker gets a request, and in what form."""
