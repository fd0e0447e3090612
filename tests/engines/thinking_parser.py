"""Lets vLLM find the reasoning in the answers that thinking.jinja brings about.

Of vLLM's parsers, Olmo 3's needs no special tokens, and so fits SmolLM2. But it would
take the end of an example's reasoning in the prompt for the end of the model's own.
"""

from collections.abc import Sequence

from vllm.reasoning import ReasoningParserManager
from vllm.reasoning.olmo3_reasoning_parser import Olmo3ReasoningParser


@ReasoningParserManager.register_module("last-turn")
class LastTurnParser(Olmo3ReasoningParser):
    def is_reasoning_end(self, input_ids: Sequence[int]) -> bool:
        turn_start = self.vocab["<|im_start|>"]
        starts = [index for index, token in enumerate(input_ids) if token == turn_start]
        return super().is_reasoning_end(input_ids[max(starts, default=0) :])
