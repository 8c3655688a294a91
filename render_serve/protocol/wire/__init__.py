"""The bodies of the dialect routes, as the OpenAPI document shows them.

The readers in `render.dialects` do the checking, since these models would copy a whole history
on every turn. A test holds the two to each other.
"""
