"""Fitting a model of many parameters as a few globals, and locals that are mapped given those."""
