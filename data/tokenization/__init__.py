"""Scripts that make and arrange token stores."""
