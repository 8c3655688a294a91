"""The version of the rules that turn a conversation into a template's input."""

# Part of the fingerprint. Raise it with any change that can alter a prompt's IDs.
RULES_VERSION = 1
