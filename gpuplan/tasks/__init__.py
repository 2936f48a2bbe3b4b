"""Text generation, embedding, reranking, image classification and array calls."""
