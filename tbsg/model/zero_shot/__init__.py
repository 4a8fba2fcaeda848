"""The built-in `zero-shot` model, which `fast` also starts from. It is not the paper's model."""
