"""Diagonal and correlated Gaussians over a tree of weights, and their noise."""
