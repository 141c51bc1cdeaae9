"""HTTP routes, wire formats and the web page."""
