"""Per-sample gradients as a layer's input and cotangent: the calls that give these factors, and what they give."""
