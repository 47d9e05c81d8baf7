"""Records as checked examples, made before any model loads."""
