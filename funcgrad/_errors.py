"""The exception and the warning that funcgrad adds. Bad arguments raise Python's own types."""


class TransformError(RuntimeError):
    """No route gives the right derivative of this code. The message names the place, the cause and a remedy."""


class FallbackWarning(UserWarning):
    """`torch.func` could not run the code, so a slower route did. The result is right."""
