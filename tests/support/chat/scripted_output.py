"""Makes a stub model generate given texts, through the real engine and under the request's own grammar."""

from dataclasses import dataclass, replace

import numpy as np

from gpuplan.engine.core import EngineCore
from gpuplan.engine.request import Grammar
from tests.support.stub_models import EOS_TOKEN_ID, VOCAB_SIZE


@dataclass
class ScriptedGrammar:
    token_ids: list[int]
    grammar: Grammar | None
    is_active = True

    def copy(self):
        return ScriptedGrammar(self.token_ids, self.grammar and self.grammar.copy())

    def compute_token_bitmask(self):
        word_index, bit_index = divmod(self.token_ids[0], 32)
        if self.grammar and self.grammar.is_active:
            assert self.grammar.compute_token_bitmask()[word_index] >> bit_index & 1, (
                "the grammar masks a scripted token"
            )
        bitmask = np.zeros(VOCAB_SIZE // 32 + 1, np.uint32)
        bitmask[word_index] = 1 << bit_index
        return bitmask.view(np.int32)

    def accept_token(self, token_id):
        self.token_ids = self.token_ids[1:] or [EOS_TOKEN_ID]
        if self.grammar:
            self.grammar.accept_token(token_id)


class ScriptedOutput:
    """Each request generates the next of `texts`, and the last one repeats. `prompts` receives the prompts' text."""

    def __init__(self, monkeypatch, tokenizer):
        self.texts, self.prompts = [""], []
        add_request, names = EngineCore.add_request, {value: key for key, value in tokenizer.special_token_ids.items()}

        def add_scripted_request(engine, request, listener):
            pieces = (names.get(id, "").encode() or tokenizer.get_token_bytes(id) for id in request.prompt_token_ids)
            self.prompts.append(b"".join(pieces).decode())
            text = self.texts.pop(0) if len(self.texts) > 1 else self.texts[0]
            grammar = ScriptedGrammar([*tokenizer.encode_markup(text), EOS_TOKEN_ID], request.grammar)
            return add_request(engine, replace(request, grammar=grammar), listener)

        monkeypatch.setattr(EngineCore, "add_request", add_scripted_request)
