"""The web app, its figures and the exports drawn from them."""
