"""What a call asks the engine to compute for each sample."""

from dataclasses import dataclass, field

from funcgrad._data.samples import Randomness
from funcgrad._engine import tape
from funcgrad._engine.plan import Factoring, ModelNeeds
from funcgrad._engine.sample_verification import WorkCheck


@dataclass(frozen=True)
class SampleRequest:
    """It stays the same for the whole call. What the engine finds out on the way goes into the `Plan`."""

    chunk_size: int | None
    randomness: Randomness
    create_graph: bool = False
    work: tape.Work = tape.gradient
    """What is computed from the tape of each sample. By default its loss, and the factors of its gradient."""
    check: WorkCheck = field(default_factory=WorkCheck)
    """How the outcome of the work is verified."""
    wraps_gradient: bool = False
    """Whether the work, though it is not `tape.gradient`, returns the same for a scalar loss."""
    factoring: Factoring = "lean"
    keeps_padding: bool = False
    """The result has an entry for each position, so `Samples.unpadded` must cut nothing off."""
    model_needs: ModelNeeds = "order"
    splits_cotangents: bool = True
    """Whether a sample's cotangents may be pulled back a few at a time, if they do not all fit in memory."""
    fixed_bytes: int | None = None
    """The memory that a sample takes beside its forward pass. None means the size of the parameters."""
    limits_cpu_chunks: bool = False
    """For a call that needs the host's memory for other things. Larger chunks are no faster on a CPU."""

    @property
    def wants_gradient(self) -> bool:
        return self.work is tape.gradient or self.wraps_gradient
