"""What is replaced in asv, which has no hooks of its own."""
