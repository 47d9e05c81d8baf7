"""The gym: verifiable tasks in several languages, with their generator and their reward."""
