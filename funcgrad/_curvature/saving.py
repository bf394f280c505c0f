"""A sum over batches as a part of a file: each batch's program, and its constants."""

from funcgrad._curvature.batch_sum import BatchSum
from funcgrad._linalg.files import Json, Writer, write_space
from funcgrad._programs import schema
from funcgrad._programs.program import Code


class Saveable(BatchSum):
    def state(self, writer: Writer, scale: float) -> Json:
        if self.ranks is not None:
            raise ValueError(
                "An operator over a group cannot be saved, since no rank holds all of it. Save one for each shard, "
                "made without group=, and add the loaded ones with their weights."
            )
        codes: list[Code] = []
        places: dict[int, int] = {}
        written_codes = []
        batches = []
        for program, is_new in self.programs():
            if id(program.code) not in places:
                places[id(program.code)] = len(codes)
                codes.append(program.code)
                written_codes.append(schema.write_code(program.code))
            first = len(writer.tensors)
            constants = [writer.constant(tensor) for tensor in program.ready()]
            batches.append([places[id(program.code)], constants])
            if is_new:
                # It was not kept because memory is short.
                writer.move_to_disk(first)
        return {
            "name": self.name,
            "scale": scale * self.scale,
            "precision": self.precision,
            "space": write_space(self.space),
            "codes": written_codes,
            "batches": batches,
        }
