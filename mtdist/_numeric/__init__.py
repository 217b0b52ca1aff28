"""Compilation, threads, SIMD and parameter validation."""
