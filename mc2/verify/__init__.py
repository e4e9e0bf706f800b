"""What ``mc2 verify`` runs, and how it judges the results."""
