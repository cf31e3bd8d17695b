"""Mixture-of-experts layers: the router, the experts that a rank holds, and the traffic between them."""
