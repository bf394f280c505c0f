"""The plan of a call, the driver that retries, the routes, and the factors that they give."""
