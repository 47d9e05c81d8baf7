"""Finding users' files, cutting them into units of work and reading them as records."""
