"""Training and evaluation. The scripts in tools/ are the way in."""
