"""Prepares what a request needs beside its tokens: its images' embeddings and its grammar's masks."""
