"""The web server, and one session class for each page."""
