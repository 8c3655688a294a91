"""From a request body to its prompts, and from those to a reply. No HTTP."""
