"""What the commands share: their parser, and errors as one line."""
