"""``mc2 estimate``: one rank of a full-size job runs with no memory and no peers, and a model times it."""
