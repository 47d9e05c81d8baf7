"""Other trainers, each set up to do the same work as ours. They import nothing that their environments lack."""
