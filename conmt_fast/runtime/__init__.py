"""What any part of a process needs: its hardware, ranks, files, randomness and console."""
