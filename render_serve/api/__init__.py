"""HTTP routes and server plumbing, shared by the render service, the router and the worker."""
