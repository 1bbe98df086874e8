"""The gRPC service. It holds only a cache that it can rebuild, and counts not yet written."""
