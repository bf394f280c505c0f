"""From a model, a batch and a loss to a pure function of the parameters."""
