"""The pages that hold an encoder's outputs. Requests with equal inputs share them, and they outlive a request."""

from collections.abc import Collection
from dataclasses import dataclass

from gpuplan.engine.request import EncoderInput
from specs.ir.batch_metadata import PAGE_SIZE
from specs.support.integers import ceil_div


@dataclass(eq=False)
class EncoderOutput:
    digest: bytes  # of its input
    page_ids: list[int]
    ref_count: int = 0
    is_computed: bool = False  # whether the run that writes the pages has been submitted


class EncoderPagePool:
    def __init__(self) -> None:
        self.page_count = 0
        self._free_page_ids: list[int] = []
        self._outputs: dict[bytes, EncoderOutput] = {}  # by digest, least recently used first

    @property
    def allocated_page_count(self) -> int:
        return sum(len(output.page_ids) for output in self._outputs.values() if output.ref_count)

    def grow(self, page_count: int) -> None:
        self._free_page_ids[:0] = reversed(range(self.page_count, page_count))
        self.page_count = max(self.page_count, page_count)

    def count_required_pages(self, inputs: Collection[EncoderInput]) -> int:
        """Return the pool size that holds the outputs of `inputs` beside the referenced ones."""
        referenced_digests = {digest for digest, output in self._outputs.items() if output.ref_count}
        new_inputs = [encoder_input for encoder_input in inputs if encoder_input.digest not in referenced_digests]
        return self.allocated_page_count + count_encoder_pages(new_inputs)

    def acquire_outputs(self, inputs: Collection[EncoderInput]) -> dict[EncoderInput, EncoderOutput]:
        """Return the output of each of `inputs`. The pool must have the size that `count_required_pages` returns."""
        outputs = {}
        # Resident outputs come first, since allocating the others could evict them.
        for encoder_input in sorted(inputs, key=lambda encoder_input: encoder_input.digest not in self._outputs):
            digest = encoder_input.digest
            if digest not in self._outputs:
                self._outputs[digest] = EncoderOutput(
                    digest, self._allocate_pages(count_encoder_pages([encoder_input]))
                )
            outputs[encoder_input] = self._outputs[digest]
            outputs[encoder_input].ref_count += 1
        return outputs

    def release_output(self, output: EncoderOutput) -> None:
        output.ref_count -= 1
        self._outputs[output.digest] = self._outputs.pop(output.digest)
        if not (output.ref_count or output.is_computed):
            self._evict_output(output)

    def _allocate_pages(self, page_count: int) -> list[int]:
        while len(self._free_page_ids) < page_count:
            self._evict_output(next(output for output in self._outputs.values() if not output.ref_count))
        return [self._free_page_ids.pop() for _ in range(page_count)]

    def _evict_output(self, output: EncoderOutput) -> None:
        del self._outputs[output.digest]
        self._free_page_ids += reversed(output.page_ids)


def count_encoder_pages(inputs: Collection[EncoderInput]) -> int:
    row_counts = {encoder_input.digest: encoder_input.row_count for encoder_input in inputs}
    return sum(ceil_div(row_count, PAGE_SIZE) for row_count in row_counts.values())
