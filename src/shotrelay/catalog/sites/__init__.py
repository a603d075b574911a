"""The state of sites, their nodes, their stores and the links between them."""
