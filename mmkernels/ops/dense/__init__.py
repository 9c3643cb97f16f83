"""Plain linear layers, by the fastest route."""
