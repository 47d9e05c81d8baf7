"""FineWeb-2's quality filters: their classes (blocks.py), their order (stage.py) and their thresholds."""
