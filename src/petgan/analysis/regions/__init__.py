"""Regional values: the atlas or the user's labels, their registration, and what is measured in them."""
