"""Layers for kernel models."""
