"""What the trainers' own routes have in common."""
