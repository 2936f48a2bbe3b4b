"""Speculative decoding: proposes the next tokens of a sequence, so that one step can verify several."""
