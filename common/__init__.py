"""Plumbing that the five scripts share. No network, loss or training loop lives here."""
