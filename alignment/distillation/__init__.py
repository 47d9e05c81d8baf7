"""What distillation compares: the tokens of a student and its teacher, and their distributions."""
