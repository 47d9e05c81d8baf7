"""Learned scores from 1 to 5: training a classifier, and annotating with it."""
