"""Tuned GEMMs for LLM inference."""
