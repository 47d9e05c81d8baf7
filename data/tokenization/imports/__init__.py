"""Token stores from the files of other programs."""
