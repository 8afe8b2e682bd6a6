"""What makes a long run safe and pleasant. It knows no algorithm."""
