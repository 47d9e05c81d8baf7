"""What the tasks' generators build on: random draws, haystacks, tables and word lists."""
