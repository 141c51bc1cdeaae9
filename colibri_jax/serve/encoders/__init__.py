"""Embedding and reranking, in the shapes of OpenAI's, Ollama's, llama.cpp's, Jina's and Cohere's APIs."""
