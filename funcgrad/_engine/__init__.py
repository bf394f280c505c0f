"""The plan of a call, the driver that retries, the routes, and the tape of a forward pass."""
