"""Products with the Hessian."""
