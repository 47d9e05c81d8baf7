"""Reading a reply: its words, its numbers and the answer that it commits to."""
