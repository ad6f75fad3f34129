"""Histograms, quantiles and significance tests. Nothing here knows of requests."""
