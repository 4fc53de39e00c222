"""Stages incidents for real, and scores the causes that stepwatch gives for them."""
