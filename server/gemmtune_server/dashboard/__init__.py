"""The dashboard and the Prometheus metrics.

They are served by a process of their own, so that no query or template holds the GIL that lookups
need. `process` starts it, and is all that the API server imports.
"""
