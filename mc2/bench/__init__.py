"""What `mc2 bench` measures, and how."""
