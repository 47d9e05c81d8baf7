"""Operations that have a plain form and faster kernels, and the test that compares them."""
