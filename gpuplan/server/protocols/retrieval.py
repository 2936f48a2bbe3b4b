"""OpenAI's `/v1/embeddings`, and `/v1/rerank` as Cohere and Jina define it."""

import base64
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from executors.interface import Array
from gpuplan.server.protocols.schema import WRAP_STRING_IN_LIST, RequestSchema
from gpuplan.server.transport import JsonObject

MAX_TEXT_COUNT = 2048

Document = Annotated[str, BeforeValidator(lambda value: value.get("text") if isinstance(value, dict) else value)]


class EmbeddingRequest(RequestSchema):
    model: str = ""
    input: Annotated[list[str], Field(min_length=1, max_length=MAX_TEXT_COUNT), WRAP_STRING_IN_LIST]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool = False

    def format_response(self, vectors: Array) -> JsonObject:
        vectors, is_base64 = vectors.astype("<f4"), self.encoding_format == "base64"
        rows = [base64.b64encode(vector.tobytes()).decode() if is_base64 else vector.tolist() for vector in vectors]
        return {"data": [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]}


class RerankRequest(RequestSchema):
    model: str = ""
    query: str
    documents: list[Document] = Field(min_length=1, max_length=MAX_TEXT_COUNT)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
    raw_scores: bool = False
    truncate: bool = False

    def format_response(self, scores: Array) -> JsonObject:
        """Return the results, best first. A score is the sigmoid of the model's, unless `raw_scores` is set."""
        reported_scores = scores if self.raw_scores else np.exp(-np.logaddexp(0, -scores.astype(np.float64)))
        indices: Sequence[int] = np.argsort(-scores, kind="stable")[: self.top_n].tolist()
        results: list[JsonObject] = [
            {"index": index, "relevance_score": float(reported_scores[index])} for index in indices
        ]
        for result in results if self.return_documents else ():
            result["document"] = {"text": self.documents[result["index"]]}
        return {"results": results}
