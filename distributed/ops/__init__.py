"""Operations that have a plain form and faster ones, and the choice among them."""
