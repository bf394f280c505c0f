"""`composable()` and its rules. Importing a family's module registers its rules; it patches nothing."""

from funcgrad._rules import (  # noqa: F401
    attention,
    autocast,
    autograd,
    checkpoint,
    control_flow,
    distances,
    dropout,
    elementwise,
    embedding,
    forward_mode,
    functions,
    in_place,
    losses,
    normalisation,
    script,
    stateless,
)
