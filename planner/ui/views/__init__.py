"""The pages, in the order of a user's questions."""
