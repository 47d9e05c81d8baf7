"""A model's replies to sample prompts, and its speed."""
